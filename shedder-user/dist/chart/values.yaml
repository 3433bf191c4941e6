image:
  # Where you pushed or imported what `cargo xtask package` built.
  repository: localhost/shedder
  # The chart's own version by default.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Count what would be shed, and shed nothing. No annotation can turn this off.
dry-run: true
# Sources whose DSCP sets their tier, such as the pod network for `shedder/tier`.
trust-dscp: []
# Sources that are never shed. The kubelet's probes need no entry.
exempt: []
# More of the configuration file, such as a [[quota]].
config: ""
# Where each node keeps its incidents, which name clients' addresses. It outlasts the chart.
stateDirectory: /var/lib/shedder

metrics:
  # On the node's own network. They listen only on its loopback unless podMonitor is enabled.
  port: 9473
podMonitor:
  enabled: false
  labels: {}

priorityClassName: system-node-critical
# No CPU limit: a throttled daemon lets its leases lapse, and then everything is admitted.
resources:
  requests: { cpu: 50m, memory: 128Mi }
  limits: { memory: 512Mi }
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
