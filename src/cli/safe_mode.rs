//! `temper safe-mode`, and the DaemonSet's preStop hook.

use anyhow::Result;

use super::{RunDirArg, print};
use crate::install::safe_mode;

/// The argument of `temper safe-mode`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Switch {
    /// Stop enforcing anything, and give every container all CPUs
    On,
    /// Go back to the configured mode
    Off,
}

/// Sets the switch, and reports once the plugin has followed it.
pub async fn run(switch: Switch, folder: &RunDirArg) -> Result<()> {
    let on = switch == Switch::On;
    safe_mode::set(&folder.run_dir, on)?;
    report(on, folder).await
}

/// Gives every CPU back if the plugin is being uninstalled. SIGTERM would be too late for that,
/// because containerd lets no plugin synchronize while it stops a container.
pub async fn pre_stop(folder: &RunDirArg) -> Result<()> {
    if folder.client().pre_stop().await? { report(true, folder).await } else { Ok(()) }
}

async fn report(on: bool, folder: &RunDirArg) -> Result<()> {
    match (safe_mode::await_switch(&folder.client(), on).await?, on) {
        (None, true) => print("The plugin is not running. It will start with safe mode on."),
        (None, false) => print("The plugin is not running. It will start with safe mode off."),
        (Some(_), true) => {
            print("Safe mode is on: the scheduler is unloaded, and containers have every CPU.")
        }
        (Some(mode), false) => print(&format!("Safe mode is off, and the mode is {mode}.")),
    }
}
