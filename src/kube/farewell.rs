//! Telling an uninstall from an upgrade, which look alike to the plugin's pod.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};

use super::{Options, reporter};

/// An API server that does not answer is no reason to let go.
pub async fn is_for_good(
    client: &Client,
    options: &Options,
    node_labels: &BTreeMap<String, String>,
) -> bool {
    let Some(name) = &options.daemon_set else {
        return false;
    };
    let for_good = match Api::<DaemonSet>::default_namespaced(client.clone()).get(name).await {
        Ok(set) => {
            let selector =
                set.spec.and_then(|spec| spec.template.spec?.node_selector).unwrap_or_default();
            set.metadata.deletion_timestamp.is_some()
                || selector.iter().any(|(key, value)| node_labels.get(key) != Some(value))
        }
        // An uninstall takes the service account and its rights away at the same moment.
        Err(kube::Error::Api(status)) => [401, 403, 404].contains(&status.code),
        Err(_) => false,
    };
    if for_good {
        let unlabel = reporter::label(client, &options.node, None);
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), unlabel).await;
    }
    for_good
}
