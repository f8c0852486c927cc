//! Saved guests. A boot takes a minute and an import of PyTorch longer, but resuming takes seconds.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::{Guest, Machine, Payload, guest::EmulatorRace, paths::cached, qemu};

/// The files of the payload that act during a boot. The others can change under a saved guest.
const BOOT_FILES: [&str; 10] = [
    "boot.sh",
    "node.sh",
    "kubepods.sh",
    "containerd.toml",
    "containerd-1.toml",
    "nri.toml",
    "rig-sshd.service",
    "temper.service",
    "runc",
    "key.pub",
];
/// Names the payload disk that the saved guest has mounted.
const MOUNTED: &str = "mounted";
const MAX_EMULATOR_CRASHES: usize = 4;

/// A saved guest, of which each test gets a fresh copy.
pub struct Snapshot {
    machine: Machine,
    payload: Payload,
    /// None until the machine has booted.
    folder: Option<PathBuf>,
    /// Removes the folder of a snapshot that is not cached.
    _temporary: Option<TempDir>,
}

impl Snapshot {
    /// Gives the machine with containerd running and no plugin. It boots only if it is not cached.
    pub fn booted(machine: &Machine, payload: &Payload) -> Result<Self> {
        let inputs = (
            qemu::dependencies_of(machine)?,
            qemu::hardware(machine),
            payload.digest(&BOOT_FILES)?,
        );
        let switched_off = Self {
            machine: machine.clone(),
            payload: payload.clone(),
            folder: None,
            _temporary: None,
        };
        switched_off.after("boot", inputs, |_| Ok(()))
    }

    /// Gives this guest as it is after `prepare`. The result is cached under `name` for as long as
    /// `inputs` stay the same, so they must cover everything that `prepare` depends on.
    pub fn after(
        &self,
        name: &str,
        inputs: impl Hash,
        prepare: impl Fn(&Guest) -> Result<()>,
    ) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        (&self.folder, inputs).hash(&mut hasher);
        let versions = cached(&["snapshots"])?.join(self.machine.to_string()).join(name);
        let folder = versions.join(format!("{:016x}", hasher.finish()));
        fs::create_dir_all(&versions)?;
        let lock = File::create(versions.with_extension("lock"))?;
        lock.lock()?;
        if !folder.exists() {
            // Each takes up to a gigabyte, so only the latest is kept.
            fs::remove_dir_all(&versions)?;
            let partial = versions.join("partial");
            fs::create_dir_all(&partial)?;
            self.save_after(name, &partial, prepare)?;
            fs::rename(partial, &folder)?;
        }
        Ok(self.in_folder(folder, None))
    }

    /// Is like [`Self::after`], but the saved guest is deleted when the value is dropped.
    pub fn temporarily_after(
        &self,
        name: &str,
        prepare: impl Fn(&Guest) -> Result<()>,
    ) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("temper-rig").tempdir()?;
        self.save_after(name, folder.path(), prepare)?;
        Ok(self.in_folder(folder.path().into(), Some(folder)))
    }

    fn in_folder(&self, folder: PathBuf, _temporary: Option<TempDir>) -> Self {
        let (machine, payload) = (self.machine.clone(), self.payload.clone());
        Self { machine, payload, folder: Some(folder), _temporary }
    }

    fn save_after(
        &self,
        name: &str,
        folder: &Path,
        prepare: impl Fn(&Guest) -> Result<()>,
    ) -> Result<()> {
        self.run(name, |guest| prepare(guest).and_then(|()| guest.save(folder)))?;
        Ok(fs::write(folder.join(MOUNTED), self.payload.disk().as_os_str().as_encoded_bytes())?)
    }

    /// Runs `job` on a fresh copy of the guest. If it fails, the logs are kept under `name`.
    ///
    /// A failure is final, unless the multi-threaded emulator itself crashed the guest.
    pub fn run<T>(&self, name: &str, mut job: impl FnMut(&Guest) -> Result<T>) -> Result<T> {
        for _ in 0..MAX_EMULATOR_CRASHES {
            let mut guest = Guest::start(&self.machine, self.folder.as_deref(), &self.payload)?;
            let result =
                guest.connect().and_then(|()| self.refresh(&guest)).and_then(|()| job(&guest));
            match guest.check_kernel().and(result) {
                Ok(value) => return Ok(value),
                Err(error) if error.is::<EmulatorRace>() => {
                    eprintln!("{name}: {error}; starting again")
                }
                Err(error) => {
                    let logs = guest.keep_logs(name)?;
                    return Err(error).with_context(|| format!("logs are in {}", logs.display()));
                }
            }
        }
        bail!("the emulator crashed {MAX_EMULATOR_CRASHES} guests in a row")
    }

    /// Gives a resumed guest this build's programs.
    fn refresh(&self, guest: &Guest) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        if fs::read(folder.join(MOUNTED))? != self.payload.disk().as_os_str().as_encoded_bytes() {
            guest.sh(
                "umount /payload; blockdev --flushbufs /dev/vdb; mount -o ro /dev/vdb /payload
                      sh /payload/programs.sh",
            )?;
        }
        Ok(())
    }
}
