//! The shape of a guest, and what runs it.

use std::{
    fmt,
    fs::{self, File},
};

/// The speed of a vCPU beside a busy sibling. docs/benchmarks.md says how it was calibrated.
pub const CALIBRATED_SMT_PERCENT: u8 = 52;

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Emulator {
    /// All vCPUs follow one clock that counts instructions, so the host's load changes no figure.
    Lockstep { smt_percent: u8 },
    /// Each vCPU has a thread of the host. Only this finds races between CPUs.
    MultiThreaded,
}

#[derive(Clone, Debug, Hash, PartialEq)]
pub struct Machine {
    pub emulator: Emulator,
    /// A name from guest/kernel.sh.
    pub kernel: String,
    /// A name from guest/build.sh.
    pub image: &'static str,
    /// Each is a NUMA node with a cache of its own.
    pub sockets: usize,
    /// In each socket.
    pub cores: usize,
    /// In each core.
    pub threads: usize,
}

impl Machine {
    pub fn lockstep(kernel: &str, cores: usize, threads: usize) -> Self {
        let emulator = Emulator::Lockstep { smt_percent: CALIBRATED_SMT_PERCENT };
        Self { emulator, kernel: kernel.into(), image: "rootfs", sockets: 1, cores, threads }
    }

    pub fn multi_threaded(kernel: &str, cores: usize, threads: usize) -> Self {
        Self { emulator: Emulator::MultiThreaded, ..Self::lockstep(kernel, cores, threads) }
    }

    pub fn cpus(&self) -> usize {
        self.sockets * self.cores * self.threads
    }

    /// Some hosts have a /dev/kvm that runs only guests built for it, so this asks the CPU too.
    pub(crate) fn uses_kvm(&self) -> bool {
        let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        self.emulator == Emulator::MultiThreaded
            && cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
            && File::options().write(true).open("/dev/kvm").is_ok()
    }

    /// The label that every figure from this guest needs.
    pub fn provenance(&self) -> String {
        let cpus = self.cpus();
        match self.emulator {
            Emulator::Lockstep { smt_percent } if self.threads > 1 => {
                format!("emulated lockstep guest, {cpus} vCPUs, SMT modelled at {smt_percent}%")
            }
            Emulator::Lockstep { .. } => format!("emulated lockstep guest, {cpus} vCPUs"),
            Emulator::MultiThreaded if self.uses_kvm() => format!("KVM guest, {cpus} vCPUs"),
            Emulator::MultiThreaded => format!("emulated multi-threaded guest, {cpus} vCPUs"),
        }
    }
}

/// It leaves out the SMT setting, which a snapshot does not depend on.
impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, image, sockets, cores, threads, .. } = self;
        let emulator = match self.emulator {
            Emulator::Lockstep { .. } => "lockstep",
            Emulator::MultiThreaded if self.uses_kvm() => "kvm",
            Emulator::MultiThreaded => "multi-threaded",
        };
        write!(f, "{emulator}-{image}-{kernel}-{sockets}x{cores}x{threads}")
    }
}
