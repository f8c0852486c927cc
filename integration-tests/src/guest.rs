//! A booted guest, or a real machine in its place: commands over ssh, and its logs.

use std::{
    fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Mutex,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use tempfile::{NamedTempFile, TempDir};

use crate::{
    cri::Cri,
    eventually, parts,
    qemu::{self, Machine, Tethered},
};

const BOOT_TIMEOUT: Duration = Duration::from_secs(400);
const COMMAND_TIMEOUT: &str = "300";
const MAX_BOOTS: usize = 4;
/// QEMU's emulator can let one vCPU run code that another is patching, as loading a scheduler does.
const EMULATOR_RACE: &str = "Oops: int3";
const KERNEL_ALARMS: [&str; 5] =
    ["Oops:", "BUG:", "WARNING: ", "Kernel panic", "self-detected stall"];

#[derive(Debug, thiserror::Error)]
#[error("the guest has died")]
pub struct Died;

pub struct Guest {
    pub machine: Machine,
    pub logs: PathBuf,
    pub(crate) cri: Cri,
    ssh: Option<Tethered>,
    host: Host,
    scratch: TempDir,
}

enum Host {
    Qemu {
        process: Mutex<Tethered>,
        ssh_port: u16,
    },
    /// As ssh names it.
    Real(String),
}

/// Runs `job` on the guest in `slot`, booting it if need be. Only the emulator's race earns another
/// try. Any failure saves the logs and ends the guest, so the next job starts clean.
pub fn with_retries<T>(
    slot: &mut Option<Guest>,
    machine: &Machine,
    name: &str,
    mut job: impl FnMut(&Guest) -> Result<T>,
) -> Result<T> {
    for _ in 0..MAX_BOOTS {
        let (guest, booted) = match slot.take().filter(|guest| guest.machine == *machine) {
            Some(guest) => (guest, Ok(())),
            None => {
                let mut guest = Guest::start(machine)?;
                let booted = guest.connect();
                (guest, booted)
            }
        };
        let error = match booted
            .and_then(|()| job(&guest))
            .and_then(|value| guest.check_kernel().map(|()| value))
        {
            Ok(value) => {
                *slot = Some(guest);
                return Ok(value);
            }
            Err(error) => error,
        };
        if !guest.console().contains(EMULATOR_RACE) {
            return Err(error.context(format!("logs are in {}", guest.keep_logs(name)?.display())));
        }
        eprintln!("the emulator crashed the guest ({EMULATOR_RACE}); booting again");
    }
    bail!("the emulator crashed {MAX_BOOTS} guests in a row")
}

impl Guest {
    fn new(machine: &Machine, host: impl FnOnce(&Path, &Path) -> Result<Host>) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("temper-rig").tempdir()?;
        let logs = parts::profile_folder()?.join("guest-logs").join(machine.to_string());
        fs::create_dir_all(&logs)?;
        parts::make_payload(scratch.path())?;
        Ok(Self {
            machine: machine.clone(),
            cri: Cri::new(&scratch.path().join("cri.sock"))?,
            ssh: None,
            host: host(&scratch.path().join("payload.ext4"), &logs)?,
            logs,
            scratch,
        })
    }

    fn start(machine: &Machine) -> Result<Self> {
        Self::new(machine, |payload, logs| {
            let ssh_port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            Ok(Host::Qemu {
                process: qemu::start(machine, payload, logs, ssh_port)?.into(),
                ssh_port,
            })
        })
    }

    /// Takes over a spare machine. Its `machine` says nothing of its shape.
    pub fn adopt(destination: &str) -> Result<Self> {
        let mut node =
            Self::new(&Machine::new("real", 0, 0), |_, _| Ok(Host::Real(destination.into())))?;
        node.sh(&format!(
            "exec sh -c '{}'",
            include_str!("../guest/payload/adopt.sh").replace('\'', r"'\''")
        ))
        .map_err(|error| anyhow!("cannot use {destination}: {}", error.root_cause()))?;
        let archive = node.scratch.path().join("payload.tar");
        crate::output_of(
            Command::new("tar")
                .arg("-cf")
                .arg(&archive)
                .arg("-C")
                .arg(node.scratch.path())
                .arg("payload"),
        )?;
        node.upload(&archive, "/tmp/payload.tar")?;
        node.sh("tar -C / --no-same-owner -xf /tmp/payload.tar; sh /payload/node.sh; systemctl daemon-reload")?;
        node.connect()?;
        Ok(node)
    }

    pub fn is_virtual(&self) -> bool {
        matches!(self.host, Host::Qemu { .. })
    }

    /// The label that every figure from it needs.
    pub fn provenance(&self) -> Result<String> {
        let kind = match self.is_virtual() {
            true => self.machine.provenance(),
            false => self.sh(
                "kind=$(systemd-detect-virt -v) && kind=\"$kind virtual machine\" || kind='real hardware'
                 echo \"$kind, $(nproc --all) CPUs\"",
            )?,
        };
        Ok(format!("{kind}, Linux {}", self.sh("uname -r | cut -d+ -f1")?))
    }

    fn connect(&mut self) -> Result<()> {
        let began = Instant::now();
        while self.is_virtual() && !self.console().contains("rig: ready") {
            self.check_alive()?;
            ensure!(began.elapsed() < BOOT_TIMEOUT, "the guest did not boot in {BOOT_TIMEOUT:?}");
            sleep(Duration::from_millis(200));
        }
        let forward = format!(
            "{}:/run/containerd/containerd.sock",
            self.scratch.path().join("cri.sock").display()
        );
        let mut master = Tethered::command("ssh");
        self.aim(master.args(["-MN", "-L", &forward]).stderr(Stdio::null()));
        self.ssh = Some(Tethered::spawn(&mut master)?);
        eventually(|| {
            self.check_alive()?;
            self.cri.check_ready()
        })
    }

    fn aim(&self, ssh: &mut Command) {
        ssh.arg("-oBatchMode=yes").arg("-S").arg(self.scratch.path().join("ssh"));
        match &self.host {
            Host::Real(destination) => ssh.args(["--", destination]),
            Host::Qemu { ssh_port, .. } => {
                let options = [
                    "StrictHostKeyChecking=no",
                    "UserKnownHostsFile=/dev/null",
                    "LogLevel=ERROR",
                    "IdentitiesOnly=yes",
                ];
                ssh.args(["-F", "/dev/null", "-p", &ssh_port.to_string()])
                    .args(options.map(|option| format!("-o{option}")));
                ssh.arg("-i").arg(self.scratch.path().join("key")).arg("root@127.0.0.1")
            }
        };
    }

    /// A command line that logs in.
    pub fn ssh_command(&self) -> String {
        format!("ssh -S {} root@127.0.0.1", self.scratch.path().join("ssh").display())
    }

    /// Runs a bash script as root, and gives its output. Any failing command fails it.
    pub fn sh(&self, script: &str) -> Result<String> {
        // A file, because ssh's master would hold a pipe open past the timeout.
        let [stdout, stderr] = [NamedTempFile::new()?, NamedTempFile::new()?];
        let mut ssh = Command::new("timeout");
        self.aim(ssh.args(["--foreground", COMMAND_TIMEOUT, "ssh"]).stdin(Stdio::null()));
        ssh.arg(format!("set -e\n{script}")).stdout(stdout.reopen()?).stderr(stderr.reopen()?);
        let status = ssh.status()?;
        self.check_alive()?;
        let read = |file| {
            fs::read(file).map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned())
        };
        if !status.success() {
            let failure = format!("in the guest, `{script}` failed ({status})");
            return Err(anyhow!(read(&stderr)?).context(failure));
        }
        Ok(read(&stdout)?)
    }

    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        self.sh(&format!("mkdir -p $(dirname {path}); cat >{path} <<'END'\n{text}\nEND")).map(drop)
    }

    pub fn upload(&self, file: &Path, path: &str) -> Result<()> {
        let mut ssh = Command::new("ssh");
        self.aim(ssh.stdin(
            fs::File::open(file).with_context(|| format!("cannot open {}", file.display()))?,
        ));
        let (status, script) =
            (ssh.arg(format!("cat >{path}; chmod +x {path}")).status()?, file.display());
        ensure!(status.success(), "cannot upload {script}");
        Ok(())
    }

    /// Makes a port on the host's loopback answer at `address` in the guest.
    pub(crate) fn lend_port(&self, port: u16, address: &str) -> Result<()> {
        let mut ssh = Command::new("ssh");
        self.aim(ssh.args(["-O", "forward", "-R", &format!("{address}:127.0.0.1:{port}")]));
        crate::output_of(&mut ssh).map(drop)
    }

    /// For measuring latency. QEMU's main thread is the guest's timer hardware, and with every host
    /// core running a vCPU it would wait milliseconds for its turn, whatever the guest schedules.
    pub fn make_timers_prompt(&self) -> Result<()> {
        self.adjust_workers(|_| Some("chrt --idle --pid 0".into()))
    }

    /// Makes the vCPUs of each core share one of the host's CPUs, as siblings share a core. The first
    /// core's get only what the others leave, so that the host needs one CPU less.
    pub fn model_smt(&self) -> Result<()> {
        let allowed = sched_getaffinity(None)?;
        let host: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let needed = self.machine.cores - 1;
        ensure!(host.len() >= needed, "modelling SMT needs {needed} CPUs on the host");
        // Starved on the first core, it would hold a workload's pages locked for seconds.
        self.sh("cd /sys/kernel/mm/transparent_hugepage/khugepaged 2>/dev/null || exit 0
                 echo 86400000 >scan_sleep_millisecs")?;
        self.adjust_workers(|name| {
            let cpu: usize = name.strip_prefix("CPU ")?.split('/').next()?.parse().ok()?;
            Some(match cpu / self.machine.threads {
                0 => "renice -n 19 -p".into(),
                core => format!("taskset -cp {}", host[core - 1]),
            })
        })
    }

    fn adjust_workers(&self, command: impl Fn(&str) -> Option<String>) -> Result<()> {
        let Host::Qemu { process, .. } = &self.host else { bail!("it is not a guest") };
        process.lock().map_err(|_| Died)?.adjust_workers(command)
    }

    fn check_alive(&self) -> Result<()> {
        if let Host::Qemu { process, .. } = &self.host {
            ensure!(process.lock().is_ok_and(|mut process| !process.has_ended()), Died);
        }
        Ok(())
    }

    fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.join("console.log")).unwrap_or_default())
            .into_owned()
    }

    /// Complaints at boot are about the emulated hardware, so they do not count.
    fn check_kernel(&self) -> Result<()> {
        let console = self.console();
        let mut lines = console.lines().skip_while(|line| !line.contains("rig: ready"));
        match lines.find(|line| KERNEL_ALARMS.iter().any(|alarm| line.contains(alarm))) {
            Some(line) => bail!("the kernel complained: {line}"),
            None => Ok(()),
        }
    }

    fn keep_logs(&self, name: &str) -> Result<PathBuf> {
        let kept =
            Path::new(&format!("{}-{}", self.logs.display(), name.replace("::", "-"))).to_owned();
        let sources = [
            ("containerd.log", "journalctl -u containerd --no-pager"),
            ("temper.log", "cat /var/log/temper.log"),
            ("status.txt", "temper status"),
            ("kernel.log", "dmesg"),
            ("kubelet.log", "journalctl -u kubelet --no-pager"),
            ("containers.log", "find /var/log/pods -type f -size +0 | xargs -r tail -v -n 60"),
        ];
        for (file, command) in sources.iter().filter(|_| self.ssh.is_some()) {
            fs::write(
                self.logs.join(file),
                self.sh(command).unwrap_or_else(|error| format!("{error:#}")),
            )?;
        }
        let _ = fs::remove_dir_all(&kept);
        fs::rename(&self.logs, &kept)?;
        Ok(kept)
    }
}
