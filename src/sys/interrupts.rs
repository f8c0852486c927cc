//! Reading and setting the CPUs that take each interrupt.

use std::{fs, io, path::PathBuf};

use crate::{model::cpuset::CpuSet, policy::interrupts::Irq};

const FOLDER: &str = "/proc/irq";

/// An interrupt line or message of some device.
pub struct Interrupt {
    pub irq: Irq,
    /// The names of its handlers, which are none while no driver uses it.
    pub name: String,
    pub affinity: CpuSet,
}

fn file(irq: Irq, name: &str) -> PathBuf {
    [FOLDER, &irq.to_string(), name].iter().collect()
}

fn read_cpus(irq: Irq, name: &str) -> Option<CpuSet> {
    fs::read_to_string(file(irq, name)).ok()?.parse().ok()
}

/// Lists the interrupts. One that goes while they are read is left out.
pub fn list() -> io::Result<Vec<Interrupt>> {
    let read = |entry: fs::DirEntry| {
        let irq: Irq = entry.file_name().to_str()?.parse().ok()?;
        let name = fs::read_to_string(format!("/sys/kernel/irq/{irq}/actions")).ok()?;
        let affinity = read_cpus(irq, "smp_affinity_list")?;
        Some(Interrupt { irq, name: name.trim().into(), affinity })
    };
    Ok(fs::read_dir(FOLDER)?.flatten().filter_map(read).collect())
}

/// Returns the CPUs that really take the interrupt, which on x86 are just one of its affinity.
pub fn delivered_to(irq: Irq) -> Option<CpuSet> {
    read_cpus(irq, "effective_affinity_list").or_else(|| read_cpus(irq, "smp_affinity_list"))
}

/// Sets an interrupt's affinity. The kernel refuses for those that it spreads over the CPUs itself.
pub fn set_affinity(irq: Irq, cpus: &CpuSet) -> io::Result<()> {
    fs::write(file(irq, "smp_affinity_list"), cpus.to_string())
}
