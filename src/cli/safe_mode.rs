//! `temper safe-mode`. It works through a file, so it also works while the plugin is down.

use std::{fs, io, path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::time::sleep;

use super::{RunDirArg, print};
use crate::sys::host;

const CHECKS: u32 = 60;
const CHECK_GAP: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Switch {
    On,
    Off,
}

pub fn set(run_dir: &Path, on: bool) -> Result<()> {
    let marker = host::safe_mode_marker(run_dir);
    let result = match on {
        true => {
            marker.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&marker, ""))
        }
        false => fs::remove_file(&marker).or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
        }),
    };
    result.with_context(|| format!("cannot change {} (are you root?)", marker.display()))
}

pub async fn run(switch: Switch, folder: &RunDirArg) -> Result<()> {
    let on = switch == Switch::On;
    set(&folder.run_dir, on)?;
    await_switch(on, folder).await
}

/// SIGTERM would be too late: containerd lets no plugin synchronize while it stops a container.
pub async fn pre_stop(folder: &RunDirArg) -> Result<()> {
    if folder.client().pre_stop().await? { await_switch(true, folder).await } else { Ok(()) }
}

async fn await_switch(on: bool, folder: &RunDirArg) -> Result<()> {
    for _ in 0..CHECKS {
        let Ok(status) = folder.client().status().await else {
            return print(&format!(
                "The plugin is not running. It will start with safe mode {}.",
                if on { "on" } else { "off" }
            ));
        };
        let node = status.node;
        if !on && node.mode_reason.contains("annotation") && node.safe_mode {
            bail!(
                "the node's annotation safe-mode.temper.nri.io keeps safe mode on; remove that too"
            );
        } else if node.safe_mode == on && node.settled {
            return print(&match on {
                true => {
                    "Safe mode is on: the scheduler is unloaded, and containers have every CPU."
                        .into()
                }
                false => format!("Safe mode is off, and the mode is {}.", node.mode),
            });
        }
        sleep(CHECK_GAP).await;
    }
    bail!("the switch is set, but the runtime has not taken the cpusets yet; see `temper status`")
}
