//! Computing for a given time. It is a fixed amount of work, so a busy SMT sibling prolongs it.

use std::{
    arch::asm,
    fs,
    sync::OnceLock,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

/// It is beside the program, so a container that has one has the other.
const SPEED: &str = "/usr/local/share/load-units-per-ms";

static UNITS_PER_MS: OnceLock<u64> = OnceLock::new();

/// Reads what [`calibrate`] recorded, which [`compute`] needs.
pub fn read_speed() -> Result<()> {
    let speed = fs::read_to_string(SPEED).context("run `load calibrate` first")?.parse()?;
    UNITS_PER_MS.get_or_init(|| speed);
    Ok(())
}

/// NOPs take the guest's time, and cost the emulator next to nothing.
fn run_units(count: u64) {
    for _ in 0..count {
        // SAFETY: NOPs touch no register, flag or memory.
        unsafe { asm!(".rept 240", "nop", ".endr", options(nomem, nostack, preserves_flags)) };
    }
}

/// Does what a core with no busy sibling does in that time.
pub fn compute(amount: Duration) {
    run_units(amount.as_micros() as u64 * UNITS_PER_MS.get().unwrap_or(&0) / 1000);
}

/// Records the machine's speed. The fastest of many short trials is one that nothing disturbed.
pub fn calibrate() -> Result<()> {
    const UNITS: u64 = 2000;
    let trial = |_| {
        let began = Instant::now();
        run_units(UNITS);
        began.elapsed().as_nanos() as u64
    };
    let fastest_ns = (0..50).map(trial).min().unwrap_or(1).max(1);
    Ok(fs::write(SPEED, (UNITS * 1_000_000 / fastest_ns).to_string())?)
}
