//! Giving the node back, on an uninstall.

use std::time::{Duration, Instant};

use tracing::info;

use super::{Daemon, courier};

/// For the runtime to give its containers every CPU back.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(20);

impl Daemon {
    /// Before its pod stops: cpusets stay for a restart, but not for an uninstall.
    pub(super) async fn begins_to_leave(&mut self) -> bool {
        let for_good = match self.cluster.take() {
            Some(cluster) => cluster.farewell().await,
            None => false,
        };
        if for_good {
            info!("being removed from this node, so every container gets all CPUs back");
            self.leaving = Some(Instant::now());
            self.guarded(|roster| roster.overrule(|overrides| overrides.safe_mode = true));
            self.publish();
        }
        for_good
    }

    pub(super) fn has_left(&self) -> Option<anyhow::Result<()>> {
        let since = self.leaving?;
        if self.is_settled() && self.answered.elapsed() > courier::PERIOD {
            return Some(Ok(()));
        }
        let why = self.not_ready.as_deref().unwrap_or("the runtime is slow");
        (since.elapsed() > LEAVING_TIMEOUT)
            .then(|| Err(anyhow::anyhow!("some containers keep their cpusets: {why}")))
    }
}
