//! `[[service.route]]`: a tier for the requests that match.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use hyper::{
    Method,
    header::{HeaderName, HeaderValue},
    http::uri::Authority,
};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use shedder_common::Tier;
use toml::Spanned;

use super::{
    error::{Problem, problem},
    value::TierName,
};
use crate::text::{is_printable, printable};

pub const MAX_ROUTES: usize = 1024;
/// Each is looked for in every request.
const MAX_HEADER_NAMES: usize = 32;

/// What is empty matches anything.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// Decoded.
    pub segments: Vec<String>,
    /// In upper case.
    pub methods: Vec<String>,
    /// In lower case, as are the names of headers.
    pub hosts: Vec<String>,
    pub headers: BTreeMap<String, Vec<String>>,
    pub tier: Tier,
}

impl Route {
    /// Whether every request that matches `later` matches this too.
    pub fn covers(&self, later: &Self) -> bool {
        let includes = |own: &[String], other: &[String]| {
            own.is_empty() || !other.is_empty() && other.iter().all(|it| own.contains(it))
        };
        later.segments.starts_with(&self.segments)
            && includes(&self.methods, &later.methods)
            && includes(&self.hosts, &later.hosts)
            && self
                .headers
                .iter()
                .all(|(name, own)| later.headers.get(name).is_some_and(|it| includes(own, it)))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let methods = self.methods.join("|") + if self.methods.is_empty() { "" } else { " " };
        write!(f, "{methods}{}/{}", self.hosts.join("|"), self.segments.join("/"))?;
        self.headers
            .iter()
            .try_for_each(|(name, values)| write!(f, " [{name}: {}]", printable(&values.join("|"))))
    }
}

type Words = Spanned<Vec<Spanned<String>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RouteFile {
    path: Option<Spanned<String>>,
    methods: Option<Words>,
    hosts: Option<Words>,
    #[serde(default)]
    headers: BTreeMap<Spanned<String>, Words>,
    pub tier: Spanned<TierName>,
}

pub(super) fn check(files: Vec<RouteFile>) -> Result<Vec<Route>, Problem> {
    let mut names = BTreeSet::new();
    let route = |file: RouteFile| {
        let mut headers = BTreeMap::new();
        for (name, values) in &file.headers {
            let parsed = header_name(name.get_ref()).map_err(|cause| problem(name, cause))?;
            names.insert(parsed.clone());
            if names.len() > MAX_HEADER_NAMES {
                return Err(problem(
                    name,
                    format!(
                        "a service's routes name at most {MAX_HEADER_NAMES} different headers; have the proxy sum them up in one"
                    ),
                ));
            }
            if headers.insert(parsed, words(Some(values), header_value)?).is_some() {
                return Err(problem(
                    name,
                    "this header is named twice; put its values in one list",
                ));
            }
        }
        let path = file
            .path
            .as_ref()
            .map(|path| segments(path.get_ref()).map_err(|cause| problem(path, cause)));
        Ok(Route {
            segments: path.transpose()?.unwrap_or_default(),
            methods: words(file.methods.as_ref(), method)?,
            hosts: words(file.hosts.as_ref(), host)?,
            headers,
            tier: file.tier.get_ref().0,
        })
    };
    files.into_iter().map(route).collect()
}

type Parsed<T> = Result<T, &'static str>;

fn words(
    written: Option<&Words>,
    parse: fn(&str) -> Parsed<String>,
) -> Result<Vec<String>, Problem> {
    let Some(written) = written else { return Ok(Vec::new()) };
    if written.get_ref().is_empty() {
        return Err(problem(
            written,
            "an empty list matches nothing; to match anything, leave the key out",
        ));
    }
    let word =
        |word: &Spanned<String>| parse(word.get_ref().trim()).map_err(|cause| problem(word, cause));
    written.get_ref().iter().map(word).collect()
}

fn segments(path: &str) -> Parsed<Vec<String>> {
    let path = path.trim();
    if !path.starts_with('/') || path.contains(['?', '#', '*']) {
        return Err(
            "a path is a prefix like \"/checkout\", which covers all below it; it has no host, query or wildcard",
        );
    }
    let segment = |segment| match percent_decode_str(segment).decode_utf8() {
        Ok(text)
            if text != "."
                && text != ".."
                && text.chars().all(|c| is_printable(c) && !"/\\;".contains(c)) =>
        {
            Ok(text.into_owned())
        }
        _ => Err(
            "backends read this path in different ways; write it in UTF-8, without dot segments, %2F, `;`, backslashes or control characters",
        ),
    };
    path.split('/').filter(|segment| !segment.is_empty()).map(segment).collect()
}

fn method(text: &str) -> Parsed<String> {
    let is_method = text.parse::<Method>().is_ok() && !text.contains(['*', '|']);
    is_method
        .then(|| text.to_ascii_uppercase())
        .ok_or("not a method; list them like [\"GET\", \"POST\"]")
}

fn host(text: &str) -> Parsed<String> {
    let is_host =
        text.parse::<Authority>().is_ok_and(|it| it.host() == text) && !text.contains(['*', ',']);
    is_host
        .then(|| text.trim_end_matches('.').to_ascii_lowercase())
        .ok_or("not a host; write it like \"shop.example\", in ASCII (xn--…), with no scheme, port or wildcard")
}

fn header_name(text: &str) -> Parsed<String> {
    let name = text
        .trim()
        .parse::<HeaderName>()
        .map_err(|_| "not a header's name; write it like x-plan")?;
    if name == "host" { Err("match the host with `hosts`") } else { Ok(name.as_str().into()) }
}

fn header_value(text: &str) -> Parsed<String> {
    let is_value = HeaderValue::from_bytes(text.as_bytes()).is_ok();
    is_value.then(|| text.into()).ok_or("a header's value has no control characters")
}
