//! Telling a pod's author what is wrong, by an Event on the pod.

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{Api, Client, api::ObjectMeta};
use tokio::sync::mpsc::Receiver;

/// What the API server takes of a message.
const LONGEST_MESSAGE: usize = 1000;

pub struct Notice {
    pub pod: ObjectReference,
    pub reason: &'static str,
    pub message: String,
}

/// Posts them one at a time. One that fails is not tried again, since `status` has it too.
pub async fn post(client: Client, node: String, mut notices: Receiver<Notice>) {
    while let Some(Notice { pod, reason, message }) = notices.recv().await {
        let events =
            Api::<Event>::namespaced(client.clone(), pod.namespace.as_deref().unwrap_or_default());
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some("shedder-".into()),
                ..ObjectMeta::default()
            },
            involved_object: pod,
            type_: Some("Warning".into()),
            reason: Some(reason.into()),
            message: Some(message[..message.floor_char_boundary(LONGEST_MESSAGE)].into()),
            source: Some(EventSource {
                component: Some("shedder".into()),
                host: Some(node.clone()),
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        if let Err(error) = events.create(&Default::default(), &event).await {
            log::warn!("cannot post an Event: {error}");
        }
    }
}
