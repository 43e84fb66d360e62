//! Parsing the command line, with errors that repeat no secret from it.

use std::ffi::OsString;

use clap::Parser;
use clap::error::{ContextKind, ContextValue, Error, ErrorKind};

use crate::config::refuse_url_with_secret;
use crate::text::{HIDDEN, escape, hide_secret};

/// Exits with a usage error, or with the help or version that was asked for.
pub fn parse<T: Parser>() -> T {
    try_parse(&Vec::from_iter(std::env::args_os())).unwrap_or_else(|error| error.exit())
}

pub fn try_parse<T: Parser>(arguments: &[OsString]) -> Result<T, Error> {
    let words = Vec::from_iter(arguments.iter().skip(1).map(|each| each.to_string_lossy()));
    for (word, number) in words.iter().zip(1..) {
        refuse_url_with_secret(word).map_err(|invalid| {
            let message = format!("argument {number}: {invalid}\n");
            Error::raw(ErrorKind::ValueValidation, message)
        })?;
    }
    // The shell splits a secret at its spaces, so any word may then be a part of one.
    let may_hold_secret = words
        .iter()
        .any(|word| word.contains(['@', '?']) || hide_secret(word) != *word);
    T::try_parse_from(arguments).map_err(|error| redact(error, may_hold_secret))
}

/// Escapes or hides the one word of the command line that the error repeats.
fn redact(mut error: Error, hide: bool) -> Error {
    let part = match error.kind() {
        ErrorKind::UnknownArgument => ContextKind::InvalidArg,
        ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
        _ => ContextKind::InvalidValue,
    };
    let Some(ContextValue::String(typed)) = error.get(part) else {
        return error;
    };
    let shown = if hide { HIDDEN.into() } else { escape(typed) };
    // An empty word is how clap says that a value is missing.
    if !typed.is_empty() && shown != *typed {
        // A tip such as "to pass '-x' as a value" would repeat it.
        error.remove(ContextKind::Suggested);
        error.insert(part, ContextValue::String(shown));
    }
    error
}
