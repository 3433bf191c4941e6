//! From a question to its answer, and the counts for each route.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hyper::{
    HeaderMap, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER},
    http::request::Parts,
};
use shedder_common::{
    rules::ServiceId,
    verdict::{Answer, Question},
};

use crate::routes::{Reading, Router};

const PRIORITY: HeaderName = HeaderName::from_static("x-priority");
const REASON: HeaderName = HeaderName::from_static("x-reason");
const GRPC: &str = "application/grpc";

#[derive(Debug, Default)]
pub struct RouteCounts {
    pub admitted: AtomicU64,
    pub shed: AtomicU64,
    pub would_shed: AtomicU64,
}

/// All that it takes to answer for one service.
pub struct Desk {
    pub id: ServiceId,
    pub router: Router,
    pub routes: Vec<Arc<RouteCounts>>,
    pub judge: Arc<dyn Fn(&Question) -> Answer + Send + Sync>,
}

fn is_grpc(question: &HeaderMap) -> bool {
    let start = question.get(CONTENT_TYPE).and_then(|it| it.as_bytes().get(..GRPC.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(GRPC.as_bytes()))
}

/// The headers of `UNAVAILABLE`. The proxy sends them with a 200, which no cache must keep.
fn refuse_call(answer: &mut HeaderMap, seconds: u16) {
    answer.insert(CONTENT_TYPE, HeaderValue::from_static(GRPC));
    answer.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    answer.insert("grpc-status", 14.into());
    answer.insert("grpc-message", HeaderValue::from_static("the service is overloaded"));
    answer.insert("grpc-retry-pushback-ms", (1000 * u32::from(seconds)).into());
}

/// The status that the proxy takes for a refusal. A client can send the header too, so none may read as an admission.
fn wanted_status(question: &HeaderMap) -> Option<StatusCode> {
    let wanted = StatusCode::from_bytes(question.get("x-refuse-status")?.as_bytes()).ok()?;
    [StatusCode::FORBIDDEN, StatusCode::TOO_MANY_REQUESTS].contains(&wanted).then_some(wanted)
}

impl Desk {
    fn ask(&self, reading: Reading) -> Answer {
        let answer = (self.judge)(&Question::new(
            self.id,
            reading.source.into(),
            reading.claims,
            fastrand::u16(..),
        ));
        if let Some(counts) = reading.route.map(|route| &self.routes[route]) {
            let count = match (answer.refusal(), answer.is_shed()) {
                (Some(_), _) => &counts.shed,
                (None, true) => &counts.would_shed,
                (None, false) => &counts.admitted,
            };
            count.fetch_add(1, Relaxed);
        }
        answer
    }

    pub(super) fn answer(&self, question: &Parts, peer: Option<IpAddr>) -> Response<String> {
        let answer = self.ask(self.router.read(question, peer));
        let mut response = Response::default();
        let headers = response.headers_mut();
        if let Some(seconds) = answer.refusal() {
            headers.insert(RETRY_AFTER, seconds.into());
            headers.insert(REASON, HeaderValue::from_static("load-shedding"));
            if is_grpc(&question.headers) {
                refuse_call(headers, seconds);
            }
            *response.status_mut() =
                wanted_status(&question.headers).unwrap_or(self.refuse_status());
        } else {
            headers.insert(
                PRIORITY,
                HeaderValue::from_static(["P0", "P1", "P2", "P3"][answer.tier().index()]),
            );
        }
        response
    }

    fn refuse_status(&self) -> StatusCode {
        StatusCode::from_u16(self.router.decide().refuse_status)
            .unwrap_or(StatusCode::SERVICE_UNAVAILABLE)
    }

    /// The whole response to a question that could not be parsed. A proxy admits on an error, so a
    /// client could otherwise escape shedding with a header too many.
    pub(super) fn answer_unreadable(&self, fault: StatusCode) -> String {
        let (status, headers) = match self.ask(self.router.unreadable()).refusal() {
            Some(seconds) => (
                self.refuse_status(),
                format!("Retry-After: {seconds}\r\nX-Reason: load-shedding\r\n"),
            ),
            None => (fault, String::new()),
        };
        let (code, reason) = (status.as_u16(), status.canonical_reason().unwrap_or_default());
        format!(
            "HTTP/1.1 {code} {reason}\r\n{headers}Connection: close\r\nContent-Length: 0\r\n\r\n"
        )
    }
}
