//! A booted guest: commands over ssh, and its logs.

use std::{
    fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Mutex,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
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
    qemu: Mutex<Tethered>,
    ssh_port: u16,
    scratch: TempDir,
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
    fn start(machine: &Machine) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("temper-rig").tempdir()?;
        let logs = parts::profile_folder()?.join("guest-logs").join(machine.to_string());
        fs::create_dir_all(&logs)?;
        parts::make_payload(scratch.path())?;
        let ssh_port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        Ok(Self {
            machine: machine.clone(),
            cri: Cri::new(&scratch.path().join("cri.sock"))?,
            ssh: None,
            qemu: qemu::start(machine, &scratch.path().join("payload.ext4"), &logs, ssh_port)?
                .into(),
            logs,
            ssh_port,
            scratch,
        })
    }

    fn connect(&mut self) -> Result<()> {
        let began = Instant::now();
        while !self.console().contains("rig: ready") {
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
        let options = [
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "LogLevel=ERROR",
            "BatchMode=yes",
            "IdentitiesOnly=yes",
        ];
        ssh.args(["-F", "/dev/null", "-p", &self.ssh_port.to_string()])
            .args(options.map(|option| format!("-o{option}")));
        ssh.arg("-i")
            .arg(self.scratch.path().join("key"))
            .arg("-S")
            .arg(self.scratch.path().join("ssh"));
        ssh.arg("root@127.0.0.1");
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
        ensure!(status.success(), "in the guest, `{script}` failed ({status}): {}", read(&stderr)?);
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
        self.qemu.lock().map_err(|_| Died)?.demote_workers()
    }

    fn check_alive(&self) -> Result<()> {
        ensure!(self.qemu.lock().is_ok_and(|mut qemu| !qemu.has_ended()), Died);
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
