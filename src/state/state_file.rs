//! What a restart must not forget. The runtime still says which containers exist.

use serde::{Deserialize, Serialize};

use crate::{
    kube::{NodeAnnotations, Priorities},
    model::container::{ContainerId, Tier},
    policy::placement::Grant,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    /// Oldest first.
    pub containers: Vec<SavedContainer>,
    pub grants: Vec<Grant>,
    /// What the API last said, for a restart while it is down.
    pub priorities: Priorities,
    pub annotated: NodeAnnotations,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedContainer {
    pub id: ContainerId,
    pub tier: Tier,
    pub cpuset: CpusetOrigin,
}

/// Who last set a container's cpuset.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CpusetOrigin {
    Unmanaged,
    Ours,
    /// It came with one. Setting a field that another plugin has set fails the container.
    Foreign,
}

impl crate::sys::stored::Stored for Saved {
    const FILE: &str = "state.json";
    const VERSION: u32 = 1;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Mode,
        model::{container::Priority, cpuset::cpus},
        sys::stored::Stored,
    };

    #[test]
    fn version_1_opens_whole() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"version":1,"containers":[{"id":"a","tier":"critical","cpuset":"ours"}],"grants":[{"container":"a","cores":["2,6","3,7"]}],"priorities":{"u":{"class":"temper-high","value":7}},"annotated":{"mode":"tiers","safeMode":true}}"#;
        std::fs::write(folder.path().join("state.json"), text).unwrap();
        let expected = Saved {
            containers: vec![SavedContainer {
                id: "a".into(),
                tier: Tier::Critical,
                cpuset: CpusetOrigin::Ours,
            }],
            grants: vec![Grant { container: "a".into(), cores: vec![cpus("2,6"), cpus("3,7")] }],
            priorities: [(
                "u".into(),
                Priority { class: Some("temper-high".into()), value: Some(7) },
            )]
            .into(),
            annotated: NodeAnnotations { mode: Some(Mode::Tiers), safe_mode: true },
        };
        assert_eq!(Saved::load(folder.path()), expected);
        expected.store(folder.path()).unwrap();
        assert_eq!(std::fs::read_to_string(folder.path().join("state.json")).unwrap(), text);
    }
}
