//! The QEMU process, and others that must not outlive the rig.

use std::{
    ffi::OsStr,
    fmt,
    fs::{self, File},
    path::Path,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};

use crate::parts::cached;

const KERNEL_ARGUMENTS: &str = "root=/dev/vda rw console=ttyS0 panic=-1 oops=panic loglevel=5 \
    systemd.show_status=0 systemd.tty.term.console=dumb net.ifnames=0 tsc=reliable no_timer_check \
    mitigations=off init_on_alloc=0 audit=0 apparmor=0 cryptomgr.notests";

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    /// A name from guest/kernel.sh.
    pub kernel: String,
    /// A name from guest/build.sh.
    pub image: &'static str,
    /// Each is a NUMA node with a cache of its own.
    pub sockets: usize,
    pub cores: usize,
    pub threads: usize,
}

impl Machine {
    pub fn new(kernel: &str, cores: usize, threads: usize) -> Self {
        Self { kernel: kernel.into(), image: "rootfs", sockets: 1, cores, threads }
    }

    pub fn cpus(&self) -> usize {
        self.sockets * self.cores * self.threads
    }

    /// The label that every figure from this guest needs.
    pub fn provenance(&self) -> String {
        format!("{} guest, {} vCPUs", if has_kvm() { "KVM" } else { "emulated" }, self.cpus())
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}x{}x{}", self.kernel, self.sockets, self.cores, self.threads)
    }
}

/// Some hosts have a /dev/kvm that runs only guests built for it, so ask the CPU too.
fn has_kvm() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().write(true).open("/dev/kvm").is_ok()
}

/// A child that dies when it is dropped, and when the thread that started it does, even by SIGKILL.
pub struct Tethered(Child);

impl Tethered {
    pub fn command(program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).arg(program).stdin(Stdio::null());
        command
    }

    pub fn spawn(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).context("cannot run setpriv, from util-linux")
    }

    /// Calls `command` with the name of each thread but the first, and runs what it gives on it.
    pub fn adjust_workers(&self, command: impl Fn(&str) -> Option<String>) -> Result<()> {
        let main = self.0.id().to_string();
        for thread in fs::read_dir(format!("/proc/{main}/task"))?.flatten() {
            // It may have just ended.
            let name = fs::read_to_string(thread.path().join("comm")).unwrap_or_default();
            if let Some(command) = command(&name).filter(|_| thread.file_name() != *main) {
                let mut shell = Command::new("sh");
                let result = crate::output_of(
                    shell.args(["-c", &format!("{command} $0")]).arg(thread.file_name()),
                );
                if thread.path().exists() {
                    result?;
                }
            }
        }
        Ok(())
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for Tethered {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn start(machine: &Machine, payload: &Path, logs: &Path, ssh_port: u16) -> Result<Tethered> {
    let tree = cached(&["qemu"])?.join("tree/usr");
    let (rootfs, kernel) =
        (cached(&[machine.image])?.join("rootfs.ext4"), cached(&["kernel", &machine.kernel])?);
    let libraries = tree.join("lib/x86_64-linux-gnu");
    let mut qemu = Tethered::command(libraries.join("ld-linux-x86-64.so.2"));
    qemu.arg("--library-path").arg(&libraries).arg(tree.join("bin/qemu-system-x86_64"));
    qemu.env("QEMU_MODULE_DIR", libraries.join("qemu"));
    qemu.arg("-L").arg(tree.join("share/qemu")).arg("-L").arg(tree.join("share/seabios"));
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-m", "3G"]);
    qemu.args(["-name", "guest,debug-threads=on"]);
    qemu.args(match has_kvm() {
        true => ["-accel", "kvm", "-cpu", "host,topoext=on"],
        // An old model, because emulating AVX is slower than doing without.
        false => ["-accel", "tcg,thread=multi", "-cpu", "Westmere"],
    });

    let Machine { sockets, cores, threads, .. } = machine;
    qemu.args(["-smp", &format!("sockets={sockets},cores={cores},threads={threads}")]);
    for node in (0..*sockets).filter(|_| *sockets > 1) {
        qemu.args(["-object", &format!("memory-backend-ram,id=m{node},size={}M", 3072 / sockets)]);
        qemu.args(["-numa", &format!("node,nodeid={node},memdev=m{node}")]);
        qemu.args(["-numa", &format!("cpu,node-id={node},socket-id={node}")]);
    }

    qemu.arg("-kernel").arg(kernel.join("vmlinuz"));
    if kernel.join("initrd").exists() {
        qemu.arg("-initrd").arg(kernel.join("initrd"));
    }
    qemu.args(["-append", KERNEL_ARGUMENTS]);
    for disk in [&rootfs, payload] {
        let file = disk.to_string_lossy().replace(',', ",,");
        qemu.args(["-drive", &format!("file={file},format=raw,if=virtio,snapshot=on")]);
    }
    qemu.args([
        "-netdev",
        &format!("user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{ssh_port}-:22"),
    ]);
    qemu.args(["-device", "virtio-net-pci,netdev=net,romfile=", "-serial", "stdio"]);
    Tethered::spawn(
        qemu.stdout(File::create(logs.join("console.log"))?)
            .stderr(File::create(logs.join("qemu.log"))?),
    )
}
