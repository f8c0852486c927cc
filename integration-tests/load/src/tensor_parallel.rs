//! An engine loop and its workers, as processes with vLLM's names that poll for each other.

use std::{env, process::Command, time::Duration};

use anyhow::Result;

use crate::{progress::Log, shared, threads::Barrier, work::compute};

const FILE: &str = "/run/load/tensor-parallel";
/// This is what vLLM's engine was recorded to spend on a step.
const SCHEDULING: Duration = Duration::from_micros(650);
/// A worker launches this many layers in a step, and waits for all the others after each.
const LAYERS: u32 = 8;
const LAUNCHING: Duration = Duration::from_micros(250);

#[repr(C)]
struct Barriers {
    with_engine: Barrier,
    among_workers: Barrier,
}

fn barriers() -> Result<&'static Barriers> {
    // SAFETY: A barrier holds only atomics.
    unsafe { shared::map(FILE) }
}

/// Starts the workers, and logs each step.
pub fn engine(workers: u32) -> Result<()> {
    std::fs::write(FILE, "")?;
    let barrier = &barriers()?.with_engine;
    for _ in 0..workers {
        let arguments =
            ["tensor-parallel-worker", &workers.to_string(), "--name", "VLLM::Worker_TP"];
        Command::new(env::current_exe()?).args(arguments).spawn()?;
    }
    Log::open()?.repeat(1, || {
        compute(SCHEDULING);
        barrier.wait(workers + 1, true)?;
        barrier.wait(workers + 1, true)
    })
}

pub fn worker(workers: u32) -> Result<()> {
    let Barriers { with_engine, among_workers } = barriers()?;
    loop {
        with_engine.wait(workers + 1, true)?;
        for _ in 0..LAYERS {
            compute(LAUNCHING);
            among_workers.wait(workers, true)?;
        }
        with_engine.wait(workers + 1, true)?;
    }
}
