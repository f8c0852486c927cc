//! Pod annotations: `SETTING.temper.nri.io`, for the pod or for one container.

use super::Container;
use crate::{
    input::{Word, nearest},
    text::quoted,
};

const DOMAIN: &str = ".temper.nri.io";
const SETTINGS: &[&str] = &["tier", "placement", "lend-idle", "ignore"];

pub fn is_our_annotation(key: &str) -> bool {
    key.contains(DOMAIN)
}

/// The most specific annotation for `setting`, or why it is no use.
pub fn read<T: Word>(container: &Container, setting: &str) -> Result<Option<T>, String> {
    let scopes = [format!("/container.{}", container.name), "/pod".to_owned(), String::new()];
    let annotations = &container.pod.annotations;
    let found = scopes
        .iter()
        .find_map(|scope| annotations.get_key_value(&format!("{setting}{DOMAIN}{scope}")));
    found
        .map(|(key, value)| {
            T::from_word(value).map_err(|problem| format!("ignored {key}: {problem}"))
        })
        .transpose()
}

/// Complaints about keys in our domain that do nothing, which are mostly typing mistakes.
pub fn unknown(container: &Container) -> impl Iterator<Item = String> {
    let complain = |key: &String| {
        let (setting, scope) = key.split_once(DOMAIN)?;
        let fix = if ["profile", "threads"].contains(&setting) {
            "this version has no profiles".to_owned()
        } else if !SETTINGS.contains(&setting) {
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
