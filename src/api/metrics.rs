//! `/metrics`. Labels are a container's names and words from closed sets, never a thread's.

use std::{collections::BTreeMap, fmt};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, text},
    metrics::MetricType,
    registry::Registry,
};

use super::NodeStatus;
use crate::{
    config::Mode,
    model::{
        container::Tier,
        counters::{Counters, Throttling},
        text::printable,
        word::Word,
    },
    monitor::{Snapshot, survey::Findings},
    scheduler::State,
    sys::cgroup,
};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Each of the histogram's buckets is this many of the scheduler's.
const MERGED_BUCKETS: usize = 3;

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Row {
    tier: Tier,
    owned_cpus: usize,
    findings: Vec<&'static str>,
    throttling: Option<Throttling>,
    tally: Option<Counters>,
}

#[derive(Debug)]
struct Scrape {
    node: NodeStatus,
    /// A container and its replacement have the same labels, and the newer one wins.
    rows: BTreeMap<Labels, Row>,
}

pub fn render(snapshot: &Snapshot, findings: &Findings) -> Result<String, fmt::Error> {
    let row = |placed: &crate::monitor::PlacedContainer| {
        let container = &placed.resolved.container;
        let names = [
            ("namespace", &container.pod.namespace),
            ("pod", &container.pod.name),
            ("container", &container.name),
        ];
        let counters = snapshot.probe.as_ref().and_then(|probe| probe.counters(placed.id()));
        let from_cgroup = || Some(cgroup::cpu_stat(&cgroup::folder(placed.cgroup.as_ref()?))?.1);
        let found = findings.get(placed.id()).into_iter().flatten();
        let row = Row {
            tier: placed.resolved.settings.tier,
            owned_cpus: placed.assignment.owned.len(),
            findings: found.map(|finding| finding.kind.word()).collect(),
            throttling: counters.map(|counters| counters.throttling).or_else(from_cgroup),
            tally: counters.map(|counters| counters.threads),
        };
        (names.map(|(label, name)| (label, printable(name))).into(), row)
    };
    let rows = snapshot.containers.iter().map(row).collect();
    let (mut registry, mut page) = (Registry::default(), String::new());
    registry.register_collector(Box::new(Scrape { node: snapshot.node.clone(), rows }));
    text::encode(&mut page, &registry).map(|()| page)
}

fn family(
    encoder: &mut DescriptorEncoder,
    (name, kind, help): (&str, MetricType, &str),
    samples: impl IntoIterator<Item = (Labels, f64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    for (labels, value) in samples {
        let mut sample = family.encode_family(&labels)?;
        match kind {
            MetricType::Counter => sample.encode_counter::<NoLabelSet, _, f64>(&value, None)?,
            _ => sample.encode_gauge(&value)?,
        }
    }
    Ok(())
}

fn one_of<T: Word + PartialEq>(
    label: &'static str,
    actual: T,
) -> impl Iterator<Item = (Labels, f64)> {
    T::ALL.iter().map(move |&item| (vec![(label, item.word().into())], f64::from(item == actual)))
}

impl Scrape {
    fn each(&self, value: fn(&Row) -> Option<f64>) -> impl Iterator<Item = (Labels, f64)> {
        self.rows.iter().filter_map(move |(labels, row)| Some((labels.clone(), value(row)?)))
    }

    fn flags(
        &self,
        label: &'static str,
        words: fn(&Row) -> Vec<&'static str>,
    ) -> impl Iterator<Item = (Labels, f64)> {
        self.rows.iter().flat_map(move |(labels, row)| {
            words(row)
                .into_iter()
                .map(move |word| ([&labels[..], &[(label, word.into())]].concat(), 1.0))
        })
    }

    fn waits(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let (name, help) =
            ("temper_container_runqueue_wait_seconds", "Waits for a CPU, less throttling");
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
        for (labels, tally) in
            self.rows.iter().filter_map(|(labels, row)| Some((labels, row.tally?)))
        {
            let bucket = |(index, counts): (usize, &[u64])| match counts.len() {
                MERGED_BUCKETS => {
                    (Counters::wait_bound((index + 1) * MERGED_BUCKETS - 1), counts.iter().sum())
                }
                _ => (f64::MAX, counts.iter().sum()),
            };
            let buckets: Vec<_> =
                tally.waits.chunks(MERGED_BUCKETS).enumerate().map(bucket).collect();
            let (sum, count) = (tally.wait_ns as f64 / 1e9, tally.waits.iter().sum());
            family
                .encode_family(labels)?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        Ok(())
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        use MetricType::{Counter, Gauge};
        let (encoder, node) = (&mut encoder, &self.node);
        let alone = |value: f64| [(Labels::new(), value)];
        family(
            encoder,
            ("temper_repairs", Counter, "Cpusets and containers that the audit put right"),
            alone(node.repairs as f64),
        )?;
        family(
            encoder,
            ("temper_safe_mode", Gauge, "Safe mode is on"),
            alone(node.safe_mode.into()),
        )?;
        family(
            encoder,
            ("temper_ready", Gauge, "Synchronized with the runtime"),
            alone(node.ready.into()),
        )?;
        family(
            encoder,
            ("temper_problems", Gauge, "Problems in `temper status`"),
            alone(node.problems.len() as f64),
        )?;
        family(
            encoder,
            ("temper_mode", Gauge, "The mode in force"),
            one_of::<Mode>("mode", node.mode),
        )?;
        family(
            encoder,
            ("temper_scheduler_state", Gauge, "The scheduler's state"),
            one_of::<State>("state", node.scheduler.state),
        )?;
        family(
            encoder,
            ("temper_scheduler_ejections", Counter, "Ejections by the kernel"),
            alone(node.scheduler.ejections.into()),
        )?;

        family(
            encoder,
            ("temper_container_tier", Gauge, "Its tier"),
            self.flags("tier", |row| vec![row.tier.word()]),
        )?;
        family(
            encoder,
            ("temper_container_finding", Gauge, "A current finding"),
            self.flags("finding", |row| row.findings.clone()),
        )?;
        family(
            encoder,
            ("temper_container_owned_cpus", Gauge, "CPUs that it owns"),
            self.each(|row| Some(row.owned_cpus as f64)),
        )?;
        family(
            encoder,
            (
                "temper_container_cpu_periods",
                Counter,
                "Periods of its limit in which it was active",
            ),
            self.each(|row| Some(row.throttling?.periods as f64)),
        )?;
        family(
            encoder,
            (
                "temper_container_cpu_throttled_periods",
                Counter,
                "Periods in which its limit held it back",
            ),
            self.each(|row| Some(row.throttling?.throttled_periods as f64)),
        )?;
        family(
            encoder,
            ("temper_container_cpu_throttled_seconds", Counter, "Time that its limit held it back"),
            self.each(|row| Some(row.throttling?.throttled_ns as f64 / 1e9)),
        )?;
        self.waits(encoder)
    }
}
