//! Keeping a resize that CRI-O has forgotten.
//!
//! After a restart, CRI-O lists each container with the shares and the quota that it was created
//! with. Its cgroup has the real limit. The cgroup's weight is too coarse to give the request, so
//! that comes from the checkpoint.

use serde::{Deserialize, Serialize};

use super::RuntimeContainer;
use crate::model::{container::Qos, millicores::Millicores};

/// systemd rounds a quota up to a hundredth of a CPU.
const ROUNDING: u32 = 10;

/// A container's request at its creation and after its last resize, in millicores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resized {
    pub from: u32,
    pub to: u32,
}

/// Corrects the request and the limit of a container that CRI-O has listed.
pub fn correct(listed: &mut RuntimeContainer, on_record: Option<Resized>) {
    let container = &mut listed.container;
    let was_resized = match (container.limit, listed.cgroup_limit) {
        (Some(spec), Some(cgroup)) => Some(spec.rate.0.abs_diff(cgroup.rate.0) >= ROUNDING),
        _ => None,
    };
    if was_resized == Some(true) {
        container.limit = listed.cgroup_limit;
    }
    let request_follows_limit = container.pod.qos == Qos::Guaranteed;
    match (was_resized.filter(|_| request_follows_limit), container.limit, on_record) {
        (Some(true), Some(limit), _) => container.request = limit.rate,
        (None, _, Some(Resized { from, to })) if container.request.0 == from => {
            container.request = Millicores(to);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{container::container, millicores::Limit};

    #[test]
    fn the_cgroup_gives_the_limit_and_a_guaranteed_request() {
        let limit = |millicores: i64| Limit::new(millicores * 100, 100_000);
        for (qos, in_cgroup, on_record, expected) in [
            (Qos::Guaranteed, 4000, None, (4000, 4000)),
            (Qos::Guaranteed, 2000, Some(6000), (1995, 1995)),
            (Qos::Burstable, 4000, None, (1995, 4000)),
            (Qos::Burstable, 4000, Some(3000), (3000, 4000)),
        ] {
            let mut container = container("a", "", 1995);
            (container.pod.qos, container.limit) = (qos, limit(1995));
            let mut listed = RuntimeContainer {
                container,
                cgroup_limit: limit(in_cgroup),
                ..Default::default()
            };
            correct(&mut listed, on_record.map(|to| Resized { from: 1995, to }));
            assert_eq!(
                (listed.container.request.0, listed.container.limit.unwrap().rate.0),
                expected
            );
        }
    }
}
