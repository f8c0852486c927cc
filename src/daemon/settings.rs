//! Following changes to the config, the profiles, the switches, the topology and the cluster.

use tracing::info;

use super::{
    Daemon,
    watcher::{Change, Switches},
};
use crate::config::{Config, input::Fault};

impl Daemon {
    /// A runtime that launches the plugin hands it the text of its config.
    pub(super) fn connected(&mut self, runtime: &str, config: &str) -> anyhow::Result<()> {
        runtime.clone_into(&mut self.runtime);
        if !config.trim().is_empty() {
            let parsed = crate::config::input::read(config.as_bytes())
                .and_then(|text| Config::parse(&text, self.roster.topology()));
            self.set_config(parsed.map_err(|fault: Fault| {
                fault.within("the plugin's file in the runtime's conf.d")
            })?);
        }
        Ok(())
    }

    fn set_config(&mut self, config: Config) {
        let profiles = self.roster.config().profiles.clone();
        self.guarded(|roster| roster.set_config(Config { profiles, ..config }));
    }

    pub(super) fn apply(&mut self, change: Change) {
        match change {
            Change::Config(Ok(config)) => {
                info!("read the changed config");
                self.note("config", None);
                self.set_config(config);
            }
            Change::Config(Err(error)) => {
                self.note("config", Some(format!("keeping the last good config: {error}")));
            }
            Change::Profiles(Ok(profiles)) => {
                info!("read the changed profiles");
                self.note("profiles", None);
                let config = Config { profiles: profiles.into(), ..self.roster.config().clone() };
                self.guarded(|roster| roster.set_config(config));
            }
            Change::Profiles(Err(error)) => {
                self.note("profiles", Some(format!("keeping the last good profiles: {error}")));
            }
            Change::Switches(Switches { safe_mode, kubelet_is_static }) => {
                let safe_mode = safe_mode || self.leaving.is_some();
                self.guarded(|roster| {
                    roster.overrule(|now| {
                        (now.safe_mode, now.kubelet_is_static) = (safe_mode, kubelet_is_static)
                    })
                });
            }
            Change::Topology(topology) => {
                info!("the online CPUs are {}", topology.cpus());
                self.guarded(|roster| roster.set_topology(topology));
            }
        }
        self.publish();
    }

    pub(super) fn follow_cluster(&mut self) {
        let Some(view) = self.cluster.as_ref().map(|cluster| cluster.view.borrow().clone()) else {
            // An earlier process may have had the API, and nothing would take its wishes back.
            return self
                .guarded(|roster| roster.overrule(|now| now.annotated = Default::default()));
        };
        let outage = view.outage.map(|error| {
            format!("going on with the priorities last heard, as the Kubernetes API fails: {error}")
        });
        self.note("api", outage);
        self.note("node", view.node_problem);
        self.guarded(|roster| {
            view.priorities.into_iter().for_each(|priorities| roster.set_priorities(priorities));
            roster.overrule(|overrides| {
                overrides.annotated = view.wishes.unwrap_or(overrides.annotated)
            });
        });
    }
}
