//! Guesses at what was meant by text that is not TOML, or by a key that does not exist.

use crate::text::{is_unprintable, near_miss};

/// Words from other tools, and the key that does their job here.
const SYNONYMS: [(&str, &str); 14] = [
    ("password", "secret"),
    ("password_file", "secret_file"),
    ("target_password", "target_secret"),
    ("url", "paths"),
    ("iqn", "name"),
    ("acl", "allow"),
    ("portal", "listen"),
    ("portals", "listen"),
    ("file", "path"),
    ("lun", "id"),
    ("threads", "reactors"),
    ("traffic_class", "tos"),
    ("iface", "source"),
    ("host_traddr", "source"),
];

pub fn for_syntax(error: &toml::de::Error, text: &str) -> &'static str {
    let start = error.span().map(|span| span.start);
    let (before, after) = (start.and_then(|at| text.split_at_checked(at))).unwrap_or_default();
    // Only near the error, since a file may be one long line with an error at each byte.
    let on_line = |each: &char| *each != '\n';
    let before = before.chars().rev().take(100).take_while(on_line);
    let near = String::from_iter(before.chain(after.chars().take(100).take_while(on_line)));
    let is_invisible = |it: char| !it.is_ascii() && (it.is_whitespace() || is_unprintable(it));
    if near.contains('\0') {
        "the config is UTF-16 or not text; save it as UTF-8"
    } else if error.message().contains("duplicate") {
        "keep one of the two; sections that repeat take double brackets, as in [[export]]"
    } else if error.message().contains("carriage return") {
        "save the config with LF or CRLF line endings"
    } else if near.contains(is_invisible) {
        "the line holds a no-break space or an invisible character; type it again"
    } else {
        "write key = value, with text, sizes and durations in straight \"quotes\""
    }
}

pub fn for_unknown_key(name: &str, known: &[&str]) -> String {
    let is_meant = |(word, key): &(_, _)| *word == name && known.contains(key);
    let synonym = SYNONYMS.into_iter().find(is_meant).map(|(_, key)| key);
    let near = synonym.or_else(|| near_miss(name, known.iter().copied()));
    match (name, near) {
        ("include" | "state_dir" | "control", _) => "move it above the first [section]".into(),
        ("lun", None) => "write [[target.lun]] below its [[target]]".into(),
        (_, Some(near)) => format!("did you mean `{near}`?"),
        (_, None) => format!("the keys here are {}", known.join(", ")),
    }
}
