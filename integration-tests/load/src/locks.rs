//! Loads that hold the kernel's locks, and a probe that waits for those locks.

use std::{
    fs,
    path::Path,
    process,
    ptr::null_mut,
    thread::{park, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::{
    io_uring::{
        IoringEnterFlags, IoringSetupFlags, io_uring_enter, io_uring_params, io_uring_setup,
    },
    mm::{MapFlags, ProtFlags, mmap_anonymous, munmap},
    process::{WaitOptions, wait},
    thread::{MembarrierCommand, membarrier},
};

use crate::print;

/// Copying this much memory's page tables keeps the process's memory lock for milliseconds.
pub fn fork(megabytes: usize, pause: Duration) -> Result<()> {
    let mut memory = vec![0_u8; megabytes << 20];
    // SAFETY: The call takes no pointer. Huge pages would leave hardly any page tables to copy.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) };
    memory.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    std::hint::black_box(&memory);
    loop {
        // SAFETY: The process has one thread, and the child only exits.
        unsafe {
            if libc::fork() == 0 {
                libc::_exit(0);
            }
        }
        wait(WaitOptions::empty())?;
        sleep(pause);
    }
}

/// Maps and unmaps memory with no pause, so it nearly always holds its memory lock.
pub fn remap(megabytes: usize) -> Result<()> {
    let (length, access) = (megabytes << 20, ProtFlags::READ | ProtFlags::WRITE);
    loop {
        // SAFETY: The mapping is new, and nothing uses it.
        unsafe {
            let flags = MapFlags::PRIVATE | MapFlags::POPULATE;
            munmap(mmap_anonymous(null_mut(), length, access, flags)?, length)?;
        }
    }
}

/// Starts io_uring's polling thread, which spins and never leaves the kernel.
pub fn poll_ring() -> Result<()> {
    let mut parameters = io_uring_params::default();
    parameters.flags = IoringSetupFlags::SQPOLL;
    parameters.sq_thread_idle = 3_600_000;
    // SAFETY: Neither call is given a pointer other than to the parameters, which outlive them.
    let _ring = unsafe {
        let ring = io_uring_setup(1, &mut parameters)?;
        io_uring_enter(&ring, 0, 0, IoringEnterFlags::SQ_WAKEUP)?;
        ring
    };
    loop {
        park();
    }
}

/// Prints the longest wait, in ms, for an RCU grace period, for a move to the cgroup, and to read
/// every process's command line as `ps` does.
pub fn probe(duration: Duration, cgroup: &Path) -> Result<()> {
    let read_command_lines = || {
        for process in fs::read_dir("/proc")? {
            // A process may have exited, and not every entry is a process.
            let _ = fs::read(process?.path().join("cmdline"));
        }
        Ok(())
    };
    let steps: [&dyn Fn() -> Result<()>; 3] = [
        &|| Ok(membarrier(MembarrierCommand::Global)?),
        &|| Ok(fs::write(cgroup.join("cgroup.procs"), process::id().to_string())?),
        &read_command_lines,
    ];
    let (mut longest, until) = ([Duration::ZERO; 3], Instant::now() + duration);
    while Instant::now() < until {
        for (step, longest) in steps.iter().zip(&mut longest) {
            let began = Instant::now();
            step()?;
            *longest = began.elapsed().max(*longest);
            sleep(Duration::from_millis(7));
        }
    }
    print(longest.map(|wait| wait.as_secs_f64() * 1000.0));
    Ok(())
}
