apiVersion: v2
name: shedder
description: Priority load shedding for annotated pods, in the Linux kernel
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
