apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "shedder.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "shedder.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shedder.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "shedder.config" . | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # To know the node's own addresses, and to find each pod's network namespace.
      hostNetwork: true
      hostPID: true
      nodeSelector: {{ .Values.nodeSelector | toJson }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: kubernetes.io/arch, operator: In, values: [amd64, arm64] }
      tolerations: {{ .Values.tolerations | toJson }}
      imagePullSecrets: {{ .Values.imagePullSecrets | toJson }}
      containers:
        - name: shedder
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --kubernetes
            - --state-dir=/var/lib/shedder
            - --metrics={{ if .Values.podMonitor.enabled }}[$(NODE_IP)]{{ else }}127.0.0.1{{ end }}:{{ .Values.metrics.port }}
            {{- if index .Values "dry-run" }}
            - --dry-run
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - name: NODE_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
          ports:
            - { name: metrics, containerPort: {{ .Values.metrics.port }} }
          securityContext:
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE, SYS_NICE, IPC_LOCK]
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            # The default profiles hide other containers' namespaces.
            appArmorProfile: { type: Unconfined }
            seLinuxOptions: { type: spc_t }
          # On a slow or busy node, the kernel takes a while to verify the programs.
          startupProbe:
            exec: { command: [shedder, status] }
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 60
          # It answers only while the control thread does.
          readinessProbe:
            exec: { command: [shedder, status] }
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            exec: { command: [shedder, status] }
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ .Values.resources | toJson }}
          volumeMounts:
            - { name: config, mountPath: /etc/shedder, readOnly: true }
            - { name: run, mountPath: /run/shedder }
            - { name: state, mountPath: /var/lib/shedder }
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
      volumes:
        - name: config
          configMap: { name: {{ .Release.Name }} }
        - name: run
          emptyDir: {}
        - name: state
          hostPath: { path: {{ .Values.stateDirectory | quote }}, type: DirectoryOrCreate }
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
