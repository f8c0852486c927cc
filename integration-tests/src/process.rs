//! Programs on the host.

use std::{
    ffi::OsStr,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// Runs a command, and gives its output or an error that holds its stderr.
pub fn output_of(command: &mut Command) -> Result<String> {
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

/// A child that dies when it is dropped, and when the thread that started it does, even by SIGKILL.
pub struct KillOnDrop(Child);

impl KillOnDrop {
    /// Prepares a command that the kernel kills when the calling thread ends.
    pub fn command(program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).arg(program).stdin(Stdio::null());
        command
    }

    /// Starts a command from [`Self::command`].
    pub fn spawn(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).context("cannot run setpriv, from util-linux")
    }

    /// Checks without waiting.
    pub fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
