//! Telling an uninstall from an upgrade. The plugin's pod is stopped in the same way for both, but
//! cpusets must stay through an upgrade and be undone by an uninstall.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::Api;
use tokio::time::timeout;

use super::{Session, reporter};
use crate::state::Event;

const CHECK_TIMEOUT: Duration = Duration::from_secs(4);
const UNLABEL_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts the uninstall if the plugin's DaemonSet has gone or no longer selects this node, and
/// returns whether it did. An API server that does not answer is no reason to undo anything.
pub async fn begin_if_removed(session: &Session) -> bool {
    let is_removed = timeout(CHECK_TIMEOUT, is_removed(session)).await == Ok(true);
    if is_removed {
        session.stop_reporting.notify_one();
        session.node.send(Event::Uninstall);
        // This fails if the service account has gone already, and the labels then stay.
        let _ = timeout(UNLABEL_TIMEOUT, reporter::set_labels(session, None)).await;
    }
    is_removed
}

async fn is_removed(session: &Session) -> bool {
    let Some(name) = &session.options.daemon_set else { return false };
    match Api::<DaemonSet>::default_namespaced(session.client.clone()).get(name).await {
        Ok(set) => {
            let selector = set.spec.and_then(|spec| spec.template.spec?.node_selector);
            let labels = &session.view.borrow().labels;
            set.metadata.deletion_timestamp.is_some()
                || selector.iter().flatten().any(|(key, value)| labels.get(key) != Some(value))
        }
        // An uninstall takes the service account and its rights away at the same moment.
        Err(kube::Error::Api(status)) => [401, 403, 404].contains(&status.code),
        Err(_) => false,
    }
}
