//! What the cases share.

use std::{
    cell::RefCell,
    fmt::{Debug, Display},
    ops::RangeBounds,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use temper_rig::{Container, ContainerSpec, Guest, Pod, PodSpec, eventually};

/// How many of the guest's seconds a figure is measured over. The kernel's soft-lockup watchdog preempts
/// every CPU this often, so each window has that happen once.
pub const WINDOW: u32 = 4;

/// The kernel's words for why a scheduler was unloaded.
pub const BY_ITS_PROCESS: &str = "unregistered from user space";
pub const BY_SYSRQ: &str = "disabled by sysrq-S";
pub const BY_HOTPLUG: &str = "unregistered from the main kernel";

thread_local! {
    static NOTES: RefCell<String> = RefCell::default();
}

/// Keeps a line to print when the case ends, since other cases run at the same time.
pub fn note(line: impl Display) {
    NOTES.with_borrow_mut(|notes| *notes += &format!("\n    {line}"));
}

pub fn take_notes() -> String {
    NOTES.take()
}

/// Notes a figure, and holds it to the bounds.
pub fn expect(what: &str, value: f64, bounds: impl RangeBounds<f64> + Debug) -> Result<()> {
    note(format!("{what}: {value:.2}"));
    ensure!(bounds.contains(&value), "{what} is {value:.2}, outside {bounds:?}");
    Ok(())
}

/// Is like [`expect`], with bounds of 3% around the target.
pub fn expect_near(what: &str, value: f64, target: f64) -> Result<()> {
    expect(what, value, target * 0.97..target * 1.03)
}

/// Gives the reason for each time that a scheduler was unloaded since the last call.
fn take_unloads(guest: &Guest) -> Result<Vec<String>> {
    let script = r#"dmesg -c | sed -n 's/.*sched_ext: .* disabled (\(.*\))$/\1/p'"#;
    Ok(guest.sh(script)?.lines().map(String::from).collect())
}

pub fn expect_unloads(guest: &Guest, reasons: &[&str]) -> Result<()> {
    let unloads = take_unloads(guest)?;
    ensure!(unloads == reasons, "the scheduler's unloads were {unloads:?}, not {reasons:?}");
    Ok(())
}

/// Allows any number of unloads for one reason, for a case that cannot know how often the scheduler
/// had time to load.
pub fn expect_unloads_only(guest: &Guest, reason: &str) -> Result<()> {
    let unloads = take_unloads(guest)?;
    ensure!(unloads.iter().all(|it| it == reason), "the scheduler's unloads were {unloads:?}");
    Ok(())
}

pub fn pod(name: &str, tier: &str, load: &str, request: i64) -> PodSpec {
    ContainerSpec::new(load, request).in_pod(name, tier)
}

/// Gives a Guaranteed `critical` pod, which will own cores.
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

/// Fails unless the container has the finding, and gives the finding's fix.
pub fn expect_finding(observed: &Value, kind: &str) -> Result<String> {
    let mut findings = observed["findings"].as_array().into_iter().flatten();
    let fix = findings
        .find(|finding| finding["kind"] == kind)
        .and_then(|finding| finding["fix"].as_str());
    fix.map(String::from).with_context(|| format!("no {kind} in {observed}"))
}

/// Waits until exactly `count` of the pod's busy threads have the class.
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
