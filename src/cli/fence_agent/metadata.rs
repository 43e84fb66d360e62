//! The agent's description for Pacemaker, in the schema of the fence-agents project.

use clap::builder::StyledStr;
use clap::{Arg, CommandFactory, ValueEnum};

use super::NAME;
use super::options::{Operation, Options};

fn text(words: Option<&StyledStr>) -> String {
    let words = words.map(StyledStr::to_string).unwrap_or_default();
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    words.replace('"', "&quot;")
}

fn parameter(option: &Arg, name: &str, attributes: &str) -> String {
    let long = option.get_long().unwrap_or_default();
    let short = (option.get_short()).map_or(String::new(), |short| format!("-{short}, "));
    let (kind, value) = match long {
        _ if !option.get_action().takes_values() => ("boolean", String::new()),
        "delay" => ("second", "=[seconds]".into()),
        _ => ("string", format!("=[{long}]")),
    };
    let default = option.get_default_values().first();
    let default = default.map_or(String::new(), |it| format!(" default=\"{}\"", it.display()));
    let required = u8::from(["action", "exports"].contains(&name));
    let help = text(option.get_help());
    format!(
        r#"  <parameter name="{name}" unique="0" required="{required}"{attributes}>
    <getopt mixed="{short}--{long}{value}" />
    <content type="{kind}"{default} />
    <shortdesc lang="en">{help}</shortdesc>
  </parameter>
"#
    )
}

fn action(operation: &Operation) -> Option<String> {
    // Pacemaker then unfences each node before it starts resources there, and does so on that node.
    let attributes = match operation {
        Operation::On => r#" on_target="1" automatic="1""#,
        _ => "",
    };
    let value = operation.to_possible_value()?;
    Some(format!(
        "  <action name=\"{}\"{attributes} />\n",
        value.get_name()
    ))
}

pub fn xml() -> String {
    let command = Options::command();
    let (short, long) = (text(command.get_about()), text(command.get_long_about()));
    let long = long.trim_start_matches(&short).trim_start();
    let parameters = String::from_iter(command.get_arguments().map(|option| {
        match option.get_long().unwrap_or_default() {
            // Older releases of Pacemaker pass the node as `port`.
            "plug" => {
                parameter(option, "plug", r#" obsoletes="port""#)
                    + &parameter(option, "port", r#" deprecated="1""#)
            }
            name => parameter(option, name, ""),
        }
    }));
    let actions = String::from_iter(Operation::value_variants().iter().filter_map(action));
    format!(
        r#"<?xml version="1.0" ?>
<resource-agent name="{NAME}" shortdesc="{short}">
<longdesc>{long}</longdesc>
<vendor-url>file:///usr/share/doc/iserd/reservations.md</vendor-url>
<parameters>
{parameters}</parameters>
<actions>
{actions}</actions>
</resource-agent>"#
    )
}
