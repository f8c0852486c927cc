//! What the cases share.

use std::{fmt::Debug, io::Write, ops::RangeBounds};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use temper_rig::{Container, ContainerSpec, Guest, Pod, PodSpec, eventually};

/// How many seconds each figure is measured over.
pub fn window() -> u32 {
    std::env::var("TEMPER_WINDOW_SECONDS")
        .ok()
        .and_then(|seconds| seconds.parse().ok())
        .unwrap_or(4)
}

/// Prints a figure, and holds it to bounds that are wide enough for a busy host.
pub fn expect(what: &str, value: f64, bounds: impl RangeBounds<f64> + Debug) -> Result<()> {
    print!("\n    {what}: {value:.1}");
    std::io::stdout().flush()?;
    ensure!(bounds.contains(&value), "{what} is {value:.1}, outside {bounds:?}");
    Ok(())
}

/// For what holds except in a burst of system work, which under emulation can fill a whole window.
pub fn expect_between_bursts(
    what: &str,
    measure: impl Fn() -> Result<f64>,
    bounds: impl RangeBounds<f64> + Debug + Clone,
) -> Result<()> {
    for _ in 0..2 {
        if expect(what, measure()?, bounds.clone()).is_ok() {
            return Ok(());
        }
    }
    expect(what, measure()?, bounds)
}

pub fn pod(name: &str, tier: &str, load: &str, request: i64) -> PodSpec {
    ContainerSpec::new(load, request).in_pod(name, tier)
}

/// Guaranteed and critical.
pub fn owner(name: &str, load: &str, request: i64) -> PodSpec {
    ContainerSpec::new(load, request).guaranteed().in_pod(name, "critical")
}

pub fn mains(pods: &[Pod]) -> Vec<&Container> {
    pods.iter().map(Pod::main).collect()
}

pub fn expect_cpus(guest: &Guest, expected: &[(&Pod, &str)]) -> Result<()> {
    let (containers, wanted): (Vec<_>, Vec<_>) =
        expected.iter().map(|&(pod, cpus)| (pod.main(), cpus)).unzip();
    let actual = guest.effective_cpus(&containers)?;
    ensure!(actual == wanted, "the cpusets are {actual:?}, not {wanted:?}");
    Ok(())
}

pub fn await_cpus(guest: &Guest, expected: &[(&Pod, &str)]) -> Result<()> {
    eventually(|| expect_cpus(guest, expected))
}

pub fn expect_output(guest: &Guest, script: &str, wanted: &str) -> Result<()> {
    let output = guest.sh(script)?;
    ensure!(output.contains(wanted), "`{script}` gave {output:?}, without {wanted:?}");
    Ok(())
}

pub fn number(value: &Value) -> Result<f64> {
    value.as_f64().with_context(|| format!("{value} is not a number"))
}

/// Gives its fix.
pub fn expect_finding(observed: &Value, kind: &str) -> Result<String> {
    let mut findings = observed["findings"].as_array().into_iter().flatten();
    let fix = findings
        .find(|finding| finding["kind"] == kind)
        .and_then(|finding| finding["fix"].as_str());
    fix.map(String::from).with_context(|| format!("no {kind} in {observed}"))
}

/// Until that many of the pod's busy threads have the class.
pub fn await_roles(guest: &Guest, pod: &str, class: &str, count: usize) -> Result<()> {
    eventually(|| {
        let observed = guest.explain(pod, 1)?;
        let is_busy =
            |thread: &&Value| thread["runs"] != 0 || thread["activity"]["cpuSeconds"] != 0.0;
        let threads = observed["threads"].as_array().into_iter().flatten().filter(is_busy);
        ensure!(
            threads.filter(|thread| thread["class"] == class).count() == count,
            "not {count} {class}: {observed}"
        );
        Ok(())
    })
}
