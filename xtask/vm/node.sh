# Joins the cluster at 10.0.2.1 with the token on the kernel's command line, then obeys the console.
mkdir -p /var/lib /var/log /var/run /etc/cni/net.d /etc/containerd
mount -t tmpfs lib /var/lib
mount --make-rshared /
hostname node
echo 'root:x:0:0::/:/bin/sh' >/etc/passwd
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
echo '127.0.0.1 localhost' >/etc/hosts
touch /etc/resolv.conf
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.1

cat >/etc/cni/net.d/pods.conflist <<END
{ "cniVersion": "1.0.0", "name": "pods", "plugins": [{ "type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "ipam": { "type": "host-local", "subnet": "10.244.0.0/24" } }] }
END
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:test"
END
cat >/etc/kubeconfig <<END
{ "apiVersion": "v1", "kind": "Config", "current-context": "lab",
  "clusters": [{ "name": "lab", "cluster": { "server": "https://10.0.2.1", "insecure-skip-tls-verify": true } }],
  "users": [{ "name": "lab", "user": { "token": "$token" } }],
  "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }] }
END
cat >/etc/kubelet.json <<END
{ "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "cgroupfs",
  "authentication": { "anonymous": { "enabled": true } }, "authorization": { "mode": "AlwaysAllow" },
  "localStorageCapacityIsolation": false, "makeIPTablesUtilChains": false, "evictionHard": { "memory.available": "1Mi" } }
END
containerd >/var/log/containerd 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 1; done
for image in /*.tar; do ctr --namespace k8s.io images import "$image"; done
kubelet --config /etc/kubelet.json --kubeconfig /etc/kubeconfig >/var/log/kubelet 2>&1 &
stty -echo
echo NODE IS UP
while read -r line; do
  dash -ec "$line" </dev/null
  echo "STATUS $?"
done
