//! `temper explain`, and the views of a container that `top` shares.

use super::{
    FormatArg, RunDirArg, render, show,
    target::{Target, parse_window},
};
use crate::{
    api::{ContainerObservation, Observation, ThreadObservation},
    config::Mode,
    model::{millicores::Millicores, text::printable},
    policy::findings::Activity,
    state::SchedulerState,
};

const MAX_THREADS: usize = 12;

/// The arguments of `temper explain`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// How long to watch it
    #[arg(long, default_value = "2", value_parser = parse_window)]
    seconds: f64,
    #[command(flatten)]
    folder: RunDirArg,
    #[command(flatten)]
    format: FormatArg,
}

/// Watches the pod for a moment, and prints each of its containers.
pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let client = arguments.folder.client();
    let query = arguments.target.query(&client.status().await?.containers, arguments.seconds)?;
    show(arguments.format.output, &client.observe(&query).await?, explain)
}

fn explain(Observation { node, containers, .. }: &Observation) -> String {
    let caveat = match (node.mode, node.scheduler.state) {
        (Mode::Observe, _) => {
            Some("The node is in mode observe, so nothing below is enforced.".into())
        }
        (_, SchedulerState::Running) => None,
        _ => Some(printable(&format!(
            "The scheduler is not running ({}), so thread classes are not enforced and some figures are missing.",
            node.scheduler.reason
        ))),
    };
    caveat.into_iter().chain(containers.iter().map(container)).collect::<Vec<_>>().join("\n\n")
}

fn container(observed: &ContainerObservation) -> String {
    let report = &observed.report;
    let owns = if report.owned_cpus.is_empty() {
        "no core".into()
    } else {
        format!("CPUs {}", report.owned_cpus)
    };
    let limit =
        observed.limit_millicores.map_or("none".into(), |limit| Millicores(limit).to_string());
    let mut lines = vec![
        report.path(),
        format!(
            "  tier:       {}, request {}, limit {limit}",
            report.tier,
            Millicores(observed.request_millicores)
        ),
        format!("  placement:  {} on CPUs {}, owning {owns}", report.placement, report.cpus),
    ];
    let whole = std::slice::from_ref(&report.reason);
    let reasons = if observed.reasons.is_empty() { whole } else { &observed.reasons };
    let labels = ["why:"].into_iter().chain(std::iter::repeat(""));
    lines.extend(labels.zip(reasons).map(|(label, why)| format!("  {label:12}{why}")));
    lines.extend(observed.suggested_profile.iter().map(|name| {
        format!("  profile:    none, but its image suggests profile.temper.nri.io: {name}")
    }));
    lines.push(match &observed.activity {
        Some(activity) => format!(
            "  over {:.1} s: it ran on {:.2} CPUs and waited for {:.2}{}",
            observed.seconds,
            activity.cpu_seconds / observed.seconds,
            activity.wait_seconds / observed.seconds,
            observed
                .pressure
                .map(|pressure| format!("; CPU pressure {}%", pressure.some))
                .unwrap_or_default()
        ),
        None => "  activity:   its cgroup cannot be read".into(),
    });
    let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
    let parts = [lines.join("\n"), findings(observed), threads(observed, MAX_THREADS)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// Formats each finding with its evidence, and its fix on the next line.
pub fn findings(observed: &ContainerObservation) -> String {
    let lines = observed.findings.iter().flat_map(|finding| {
        [format!("{}: {}", finding.kind, finding.evidence), format!("  -> {}", finding.fix)]
    });
    lines.map(|line| printable(&line)).collect::<Vec<_>>().join("\n")
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.0}µs", seconds * 1e6),
        ..1.0 => format!("{:.1}ms", seconds * 1e3),
        _ => format!("{seconds:.1}s"),
    }
}

fn pair<T>(first: Option<T>, second: Option<T>, show: impl Fn(T) -> String) -> String {
    first
        .zip(second)
        .map(|(first, second)| format!("{}/{}", show(first), show(second)))
        .unwrap_or_default()
}

/// The headings of the columns that [`figures`] fills.
pub const FIGURES: [&str; 4] = ["CPU%", "WAIT P50/P99", "THROT%", "SMT% OWN/OTHER"];

/// Formats a container's or thread's activity over `seconds`. What was not measured is empty.
pub fn figures(activity: &Activity, seconds: f64) -> [String; 4] {
    let percent = |part: f64, whole: f64| format!("{:.0}", 100.0 * part / whole.max(1e-6));
    let of_cpu_time = |part: f64| percent(part.min(activity.cpu_seconds), activity.cpu_seconds);
    [
        percent(activity.cpu_seconds, seconds),
        pair(activity.wait_p50_seconds, activity.wait_p99_seconds, duration),
        activity
            .throttled_seconds
            .map(|part| percent(part.min(seconds), seconds))
            .unwrap_or_default(),
        pair(activity.beside_own_seconds, activity.beside_strangers_seconds, of_cpu_time),
    ]
}

/// Formats a table of the busiest threads, with `most` rows at most.
pub fn threads(observed: &ContainerObservation, most: usize) -> String {
    if observed.threads.is_empty() {
        return String::new();
    }
    let row = |thread: &ThreadObservation| {
        let [cpu, wait, throttled, sibling] = figures(&thread.activity, observed.seconds);
        let role = thread
            .group
            .as_ref()
            .zip(thread.class)
            .map(|(group, class)| format!("{group} ({class})"));
        let gpu = thread.gpu.map(|gpu| match thread.near_cpus {
            Some(_) => format!("near GPU {gpu}"),
            None => format!("GPU {gpu}, not kept near it"),
        });
        let moves =
            pair(thread.activity.migrations, thread.activity.preemptions, |n| n.to_string());
        let (tid, on) = (thread.tid.to_string(), thread.last_cpu.to_string());
        [
            tid,
            thread.name.clone(),
            role.into_iter().chain(gpu).collect::<Vec<_>>().join(", "),
            on,
            cpu,
            wait,
            throttled,
            sibling,
            moves,
        ]
    };
    let [cpu, wait, throttled, sibling] = FIGURES;
    let header = ["TID", "NAME", "GROUP", "ON", cpu, wait, throttled, sibling, "MOVED/PREEMPTED"];
    let table = render::table(header, observed.threads.iter().take(most).map(row));
    match observed.threads.len().saturating_sub(most) {
        0 => table,
        more => format!("{table}\nand {more} more, less busy"),
    }
}
