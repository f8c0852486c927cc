//! Boots a Debian guest with real containerd and sched_ext, and drives it as a kubelet would.
//! docs/testing.md explains how to use it.

mod cluster;
mod cri;
mod guest;
mod measure;
mod neighbours;
mod parts;
mod plugin;
mod pod;
mod qemu;
mod report;
mod workloads;

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
pub use cluster::Cluster;
pub use guest::{Guest, with_retries};
pub use measure::{Latency, Reading, median};
pub use parts::{artifact, binary_digest, cached, source_file};
pub use pod::{Container, ContainerSpec, Pod, PodSpec, weight};
pub use qemu::Machine;
pub use report::{step, table};
pub use workloads::python;

/// Runs a host command, and gives its output or an error that holds its stderr.
fn output_of(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{:?} failed ({}): {}",
        command.get_program(),
        output.status,
        stderr.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}

/// Tries until the attempt succeeds. The time is generous: it only bounds a failure.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if error.is::<guest::Died>() => return Err(error),
            Err(error) if began.elapsed() > Duration::from_secs(90) => {
                bail!("still, after 90 s: {error:#}")
            }
            Err(_) => sleep(Duration::from_millis(500)),
        }
    }
}
