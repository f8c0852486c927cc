//! The plugin inside the guest.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{Guest, eventually};

impl Guest {
    /// Starts the plugin's unit and does not wait for it. A plugin that already runs with these
    /// arguments is left alone, since loading the scheduler takes seconds.
    pub fn launch_plugin(&self, scheduler: &str) -> Result<()> {
        // Tracing patches the kernel's code every few seconds on a busy node, which crashes this emulator.
        let flags = if self.machine.can_crash_on_patching() { " --no-tracing" } else { "" };
        self.sh(&format!(
            "wanted='ARGUMENTS=--scheduler {scheduler}{flags} --config /etc/temper/config.yaml'
             [ -e /etc/temper/config.yaml ] || : >/etc/temper/config.yaml
             grep -qxF \"$wanted\" /etc/temper/arguments 2>/dev/null || systemctl stop temper
             echo $wanted >/etc/temper/arguments; systemctl start temper"
        ))
        .map(drop)
    }

    /// Starts the plugin, and waits for the scheduler state that this guest's kernel allows.
    pub fn start_plugin(&self, scheduler: &str) -> Result<()> {
        self.launch_plugin(scheduler)?;
        self.await_scheduler(match (scheduler, self.machine.kernel.as_str()) {
            ("off", _) => "off",
            (_, "plain") => "fallback",
            _ => "running",
        })
    }

    /// Sends SIGTERM, and waits until the plugin has exited.
    pub fn stop_plugin(&self) -> Result<()> {
        self.sh("systemctl stop temper").map(drop)
    }

    /// Sends SIGKILL, so that the plugin cleans nothing up, and waits until it has gone.
    pub fn kill_plugin(&self) -> Result<()> {
        self.sh("systemctl kill -s KILL temper; while systemctl -q is-active temper; do sleep 0.2; done").map(drop)
    }

    /// Gives what `temper status -o json` prints.
    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.sh("temper status -o json")?)?)
    }

    /// Gives what the plugin observes of the pod's first container.
    pub fn explain(&self, pod: &str, seconds: u32) -> Result<Value> {
        let text = self.sh(&format!("temper explain {pod} --seconds {seconds} -o json"))?;
        Ok(serde_json::from_str::<Value>(&text)?["containers"][0].take())
    }

    /// Waits until the plugin is ready and reports this scheduler state.
    pub fn await_scheduler(&self, state: &str) -> Result<()> {
        eventually(|| {
            let status = self.status()?;
            ensure!(
                status["ready"] == true && status["scheduler"]["state"] == state,
                "not {state}: {} {}",
                status["problems"],
                status["scheduler"]
            );
            Ok(())
        })
    }

    /// Asks the kernel which sched_ext scheduler runs. The name is empty if none does.
    pub fn kernel_scheduler(&self) -> Result<String> {
        self.sh("cat /sys/kernel/sched_ext/root/ops 2>/dev/null || true")
    }
}
