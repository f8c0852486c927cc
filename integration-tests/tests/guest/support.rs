//! What the cases share.

use std::{fmt::Debug, io::Write, ops::RangeBounds};

use anyhow::{Result, ensure};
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
