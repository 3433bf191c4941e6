//! The status as Prometheus metrics.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
    registry::Registry,
};

use crate::{
    histogram::{BOUNDS, Histogram},
    status::{GroupTierStatus, Health, Leaf, ServiceStatus, SignalStatus, Status, TierStatus},
};

type Labels = Vec<(&'static str, String)>;
type Series = Vec<(Labels, f64)>;

#[derive(Debug)]
struct Snapshot(Status);

fn labels_of(Leaf { service, replica, .. }: Leaf) -> Labels {
    [("service", service.into())]
        .into_iter()
        .chain(replica.map(|it| ("replica", it.into())))
        .collect()
}

impl Snapshot {
    fn per_service(&self, value: impl Fn(&ServiceStatus) -> Option<f64>) -> Series {
        self.0.leaves().filter_map(|leaf| Some((labels_of(leaf), value(leaf.status)?))).collect()
    }

    /// A series for each service and each value of one more label.
    fn split_by<I: IntoIterator<Item = (String, f64)>>(
        &self,
        label: &'static str,
        parts: impl Fn(&ServiceStatus) -> I,
    ) -> Series {
        let of = |leaf: Leaf| {
            let own = labels_of(leaf);
            parts(leaf.status)
                .into_iter()
                .map(move |(part, value)| ([&own[..], &[(label, part)]].concat(), value))
        };
        self.0.leaves().flat_map(of).collect()
    }

    fn per_tier(&self, count: fn(&TierStatus) -> u64) -> Series {
        self.split_by("tier", |service| {
            service
                .tiers
                .iter()
                .map(|tier| (tier.tier.to_string(), count(tier) as f64))
                .collect::<Vec<_>>()
        })
    }

    fn per_signal(&self, value: fn(&SignalStatus) -> Option<f64>) -> Series {
        self.split_by("signal", |service| {
            let known = service
                .signals
                .iter()
                .filter_map(|signal| Some((signal.name.clone(), value(signal)?)));
            known.collect::<Vec<_>>()
        })
    }

    fn per_group(&self, value: fn(&GroupTierStatus) -> Option<f64>) -> Series {
        let tiers = self
            .0
            .groups
            .iter()
            .flat_map(|group| group.tiers.iter().map(move |tier| (group, tier)));
        tiers
            .filter_map(|(group, tier)| {
                Some((
                    vec![("group", group.name.clone()), ("tier", tier.tier.to_string())],
                    value(tier)?,
                ))
            })
            .collect()
    }

    fn encode_responses(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let tiers =
            self.0.leaves().flat_map(|leaf| leaf.status.tiers.iter().map(move |tier| (leaf, tier)));
        let timed: Vec<_> =
            tiers.filter(|(_, tier)| tier.responses != Histogram::default()).collect();
        if timed.is_empty() {
            return Ok(());
        }
        let help = "From a request to the first byte of its response, as the kernel saw it";
        let mut family =
            encoder.encode_descriptor("response_seconds", help, None, MetricType::Histogram)?;
        for (leaf, TierStatus { tier, responses, .. }) in timed {
            let labels = [labels_of(leaf), vec![("tier", tier.to_string())]].concat();
            let buckets: Vec<_> = BOUNDS
                .into_iter()
                .chain([f64::INFINITY])
                .zip(responses.counts.map(|it| it as u64))
                .collect();
            let count = buckets.iter().map(|bucket| bucket.1).sum();
            family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(
                responses.seconds,
                count,
                &buckets,
                None,
            )?;
        }
        Ok(())
    }

    #[rustfmt::skip]
    fn counters(&self) -> Vec<(&'static str, &'static str, Series)> {
        let status = &self.0;
        let single = |count: u64| vec![(Vec::new(), count as f64)];
        let named = |counts: &[(&str, u64)]| counts.iter().map(|(name, count)| (name.to_string(), *count as f64)).collect::<Vec<_>>();
        let marks = self.split_by("outcome", |ServiceStatus { marks, .. }| {
            named(&[("trusted", marks.trusted), ("missing", marks.missing), ("ignored", marks.ignored)])
        });
        let replies = self.split_by("outcome", |ServiceStatus { replies, .. }| {
            named(&[("reset", replies.reset), ("http-503", replies.http_503), ("dropped", replies.dropped), ("failed", replies.failed)])
        });
        let of_requests = |applies: fn(&ServiceStatus) -> bool, count: fn(&TierStatus) -> u64| self.split_by("tier", |service| {
            let tiers = service.tiers.iter().filter(|_| applies(service));
            tiers.map(|tier| (tier.tier.to_string(), count(tier) as f64)).collect::<Vec<_>>()
        });
        vec![
            ("admitted", "Connection attempts admitted", self.per_tier(|tier| tier.admitted)),
            ("shed", "Connection attempts refused", self.per_tier(|tier| tier.shed)),
            ("would_shed", "Connection attempts admitted only because of dry-run", self.per_tier(|tier| tier.would_shed)),
            ("requests_admitted", "Requests admitted, at once or after being held", of_requests(ServiceStatus::sheds_requests, |tier| tier.requests_admitted)),
            ("requests_shed", "Requests on open connections that were held, reset or given a 503", of_requests(ServiceStatus::may_shed_requests, |tier| tier.requests_shed)),
            ("requests_would_shed", "Requests admitted only because of dry-run", of_requests(ServiceStatus::may_shed_requests, |tier| tier.requests_would_shed)),
            ("untimed_requests", "Requests that could not be timed", self.per_service(|service| Some(service.untimed_requests as f64))),
            ("unanswered_requests", "Requests whose client left, or whose server closed, before any answer", self.per_service(|service| Some(service.unanswered as f64))),
            ("untracked_segments", "Segments passed because their connection is not tracked", self.per_service(|service| service.sheds_requests().then_some(service.untracked as f64))),
            ("retries", "Attempts that were retransmissions of a refused one", self.per_tier(|tier| tier.retries)),
            ("retries_admitted", "Retransmissions of a refused attempt that were admitted", self.per_tier(|tier| tier.retries_admitted)),
            ("evicted", "Open connections closed", self.per_tier(|tier| tier.evicted)),
            ("would_evict", "Open connections left open only because of dry-run", self.per_tier(|tier| tier.would_evict)),
            ("exempt", "Connection attempts from exempt sources", self.per_service(|service| Some(service.exempt as f64))),
            ("marks", "First attempts by what became of their DSCP", marks),
            ("replies", "Refusals that were to be answered, by what became of the answer", replies),
            ("quota_claimed", "A group's first attempts by the tier that they claimed", self.per_group(|tier| Some(tier.claimed as f64))),
            ("quota_effective", "A group's first attempts by their tier after the quota", self.per_group(|tier| Some(tier.effective as f64))),
            ("quota_demoted", "A group's first attempts moved down from the tier that they claimed", self.per_group(|tier| Some(tier.demoted as f64))),
            ("unparsed_frames", "Frames passed because their headers could not be read", single(status.unparsed)),
            ("reloads", "Reloads that took effect", single(status.reloads)),
            ("failed_reloads", "Reloads that were refused", single(status.failed_reloads)),
            ("dropped_log_lines", "Log lines that standard error would not take", single(status.dropped_log_lines)),
            ("late_ticks", "Control ticks that came a whole tick late, or were missed", single(status.late_ticks)),
        ]
    }

    #[rustfmt::skip]
    fn gauges(&self) -> Vec<(&'static str, &'static str, Series)> {
        let status = &self.0;
        let flag = |is_set: fn(&ServiceStatus) -> bool| self.per_service(|service| Some(is_set(service).into()));
        let attached = status.interfaces.iter().map(|interface| (vec![("interface", interface.name.clone())], interface.attached.into()));
        let causes = status.leaves().map(|leaf| {
            let (by, signal) = (leaf.status.decided_by.clone(), leaf.status.deciding_signal.clone().unwrap_or_default());
            let rule = leaf.status.rule.clone().unwrap_or_default();
            ([labels_of(leaf), vec![("by", by), ("rule", rule), ("signal", signal)]].concat(), 1.0)
        });
        // An autoscaler finds a pod's metric by these two labels.
        let loads = status.leaves().filter_map(|leaf| {
            let pod = leaf.status.pod.iter().flat_map(|it| [("namespace", it.namespace.clone()), ("pod", it.name.clone())]);
            Some((labels_of(leaf).into_iter().chain(pod).collect(), leaf.status.load?))
        });
        let replicas = status.services.iter().filter_map(|it| Some((vec![("service", it.name.clone())], it.replicas.as_ref()?.len() as f64)));
        vec![
            ("cause", "Who decides the keep-tier, and the rule and the signal that the law goes by", causes.collect()),
            ("shedding", "Whether anything is being refused, or in dry-run would be", flag(|service| service.shedding)),
            ("keep_tier", "The lowest tier still admitted: 3 is every tier, 0 only P0", self.per_service(|service| Some(service.keep_tier.into()))),
            ("pressure", "The signals combined, where 1 is at the limit; absent when all are unknown", self.per_service(|service| service.pressure)),
            ("admit_rate", "Connections or requests a second that the adaptive law admits, while engaged", self.per_service(|service| service.admit_rate)),
            ("capacity", "Connections or requests a second that the service is thought to manage, while engaged", self.per_service(|service| service.capacity)),
            ("headroom", "The share of the last measured capacity that is unused", self.per_service(|service| service.headroom)),
            ("headroom_age_seconds", "How long ago that capacity was measured", self.per_service(|service| service.headroom_age_seconds)),
            ("load", "The work asked for, refused or not, over capacity; absent until there is a capacity", loads.collect()),
            ("load_is_bound", "Whether capacity is only what the CPUs would allow, so that the load may be higher", self.per_service(|service| service.load.map(|_| service.load_is_bound.into()))),
            ("unhelpful", "Whether shedding is not lowering the pressure, or was stopped for that", flag(|service| service.unhelpful)),
            ("p0_overload", "Whether P0 alone is more than the service manages", flag(|service| service.p0_overload)),
            ("blind", "Whether traffic arrives whose overload no signal could show", flag(|service| service.blind.is_some())),
            ("dry_run", "Whether the service is in dry-run", flag(|service| service.dry_run)),
            ("override", "Whether an override fixes the keep-tier", flag(|service| service.overridden.is_some())),
            ("signal_value", "A signal's reading, in seconds, as a share, or as a count", self.per_signal(|signal| signal.value)),
            ("signal_limit", "The reading at which a signal's pressure is 1", self.per_signal(|signal| Some(signal.limit))),
            ("signal_known", "Whether a signal can be read", self.per_signal(|signal| Some((signal.state == Health::Ok).into()))),
            ("quota_use", "What a group claimed of late over its quota", self.per_group(|tier| tier.quota_use)),
            ("replicas", "The replicas that are protected, for a service that is attached inside", replicas.collect()),
            ("unparsed_share", "The share of recent frames whose headers could not be read", vec![(Vec::new(), status.unparsed_share)]),
            ("attached", "Whether the program is attached", attached.collect()),
            ("unfit", "Whether the kernel refused the programs, so that nothing is protected", vec![(Vec::new(), status.unfit.into())]),
            ("paused", "Whether shedding is paused", vec![(Vec::new(), status.paused.into())]),
            ("build_info", "The version of the daemon", vec![(vec![("version", status.version.clone())], 1.0)]),
        ]
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (kind, families) in
            [(MetricType::Counter, self.counters()), (MetricType::Gauge, self.gauges())]
        {
            for (name, help, series) in families.iter().filter(|(.., series)| !series.is_empty()) {
                let mut family = encoder.encode_descriptor(name, help, None, kind)?;
                for (labels, value) in series {
                    let encode =
                        |metric: &mut prometheus_client::encoding::MetricEncoder| match kind {
                            MetricType::Counter => {
                                metric.encode_counter::<NoLabelSet, _, u64>(&(*value as u64), None)
                            }
                            _ if value.fract() == 0.0 && value.abs() < 1e15 => {
                                metric.encode_gauge(&(*value as i64))
                            }
                            _ => metric.encode_gauge(value),
                        };
                    if labels.is_empty() {
                        encode(&mut family)?
                    } else {
                        encode(&mut family.encode_family(labels)?)?
                    }
                }
            }
        }
        self.encode_responses(encoder)
    }
}

/// The status in the OpenMetrics text format.
pub fn render(status: Status) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("shedder");
    registry.register_collector(Box::new(Snapshot(status)));
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}

/// The same in Prometheus's older text format, which names a counter's family with its `_total`.
pub fn to_classic(open_metrics: &str) -> String {
    let lines: Vec<_> = open_metrics.lines().filter(|line| *line != "# EOF").collect();
    let is_counter = |line: &&str| line.starts_with("# TYPE ") && line.ends_with(" counter");
    let convert = |(index, line): (usize, &&str)| {
        let describes_counter = is_counter(line)
            || line.starts_with("# HELP ") && lines.get(index + 1).is_some_and(is_counter);
        match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            [_, keyword, name, rest] if describes_counter => {
                format!("# {keyword} {name}_total {rest}\n")
            }
            _ => format!("{line}\n"),
        }
    };
    lines.iter().enumerate().map(convert).collect()
}
