//! Counting a pod-level CPU request once.
//!
//! In a pod with `spec.resources`, the kubelet gives each container that has no request of its own
//! the pod's whole limit as its shares. NRI does not say so, and it would pass for a request.

use super::{Node, container::IdHash};
use crate::model::{container::Qos, millicores::Millicores};

impl Node {
    /// Decides what each container in the pod counts for. Where the shares add up to more than the
    /// pod's limit, they cannot all be requests. What the real requests leave of the pod's then
    /// goes to the oldest container that inherits, as in `temper plan`, and the others get none.
    /// Returns whether any container's request has changed.
    pub(super) fn count_pod_once(&mut self, pod_id: &str) -> bool {
        let hash = IdHash::of(pod_id);
        let containers = self.containers.iter_mut().filter(|it| it.pod_hash == hash);
        let mut pod: Vec<_> =
            containers.filter(|it| it.resolved.container.pod.id == pod_id).collect();
        let Some(first) = pod.iter().find(|it| it.may_inherit_shares) else { return false };
        // Its shares are the pod's limit. Unlike the pod's request, they follow a resize.
        let (limit, described) = (first.runtime_request, &first.resolved.container.pod);
        let whole = if described.qos == Qos::Guaranteed { limit } else { described.request };
        let is_pod_level = pod.iter().any(|it| it.inherits_shares)
            || pod.iter().map(|it| it.runtime_request).sum::<Millicores>() > limit;
        let own = pod.iter().filter(|it| !it.may_inherit_shares).map(|it| it.runtime_request);
        let mut spare = whole.less(own.sum());
        let mut has_changed = false;
        for tracked in pod.iter_mut().filter(|it| it.may_inherit_shares) {
            let container = &mut tracked.resolved.container;
            container.pod.request = whole;
            let request =
                if is_pod_level { std::mem::take(&mut spare) } else { tracked.runtime_request };
            has_changed |= std::mem::replace(&mut container.request, request) != request;
            tracked.inherits_shares = is_pod_level;
            tracked.resolve_again(&self.config, &self.topology);
        }
        has_changed
    }
}
