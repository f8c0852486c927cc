//! Pod annotations: `SETTING.temper.nri.io`, for the pod or for one container.

use super::input::nearest;
use crate::model::{container::Container, text::quoted};

const DOMAIN: &str = ".temper.nri.io";
const SETTINGS: &[&str] = &["tier", "profile", "threads", "placement", "lend-idle", "ignore"];

pub struct Annotation<'a> {
    pub key: &'a str,
    pub value: &'a str,
    pub names_container: bool,
}

pub fn is_our_annotation(key: &str) -> bool {
    key.contains(DOMAIN)
}

/// The most specific annotation for `setting`.
pub fn find<'a>(container: &'a Container, setting: &str) -> Option<Annotation<'a>> {
    let scopes = [&format!("/container.{}", container.name), "/pod", ""];
    scopes.iter().enumerate().find_map(|(rank, scope)| {
        let key = format!("{setting}{DOMAIN}{scope}");
        let (key, value) = container.pod.annotations.get_key_value(&key)?;
        Some(Annotation { key, value, names_container: rank == 0 })
    })
}

/// Complaints about keys in our domain that do nothing, which are mostly typing mistakes.
pub fn unknown(container: &Container) -> impl Iterator<Item = String> {
    let complain = |key: &String| {
        let (setting, scope) = key.split_once(DOMAIN)?;
        let fix = if !SETTINGS.contains(&setting) {
            format!("did you mean {}{DOMAIN}?", nearest(setting, SETTINGS))
        } else if !(["", "/pod"].contains(&scope) || scope.starts_with("/container.")) {
            "end it with /pod or /container.NAME".to_owned()
        } else {
            return None;
        };
        Some(format!("ignored {}: {fix}", quoted(key)))
    };
    // A tenant must not be able to fill the log.
    container.pod.annotations.keys().filter_map(complain).take(4)
}
