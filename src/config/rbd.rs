//! `rbd`: a LUN's store in a Ceph cluster.

use std::fmt;
use std::path::PathBuf;

use super::Invalid;
use super::field::{Field, key};
use super::spec::{self, TextOr};
use crate::text::{escape, is_unprintable};

/// What Ceph's own tools assume.
const DEFAULT_POOL: &str = "rbd";
const DEFAULT_USER: &str = "admin";
const MAX_NAME_LENGTH: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rbd {
    /// `None`: wherever Ceph looks for it.
    pub conf: Option<PathBuf>,
    /// Without "client.".
    pub user: String,
    pub image: RbdImage,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RbdImage {
    pub pool: String,
    pub namespace: Option<String>,
    pub name: String,
    pub snapshot: Option<String>,
}

/// As the `rbd` tool takes it.
impl fmt::Display for RbdImage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let folders = [Some(&self.pool), self.namespace.as_ref()];
        for folder in folders.into_iter().flatten() {
            write!(formatter, "{}/", escape(folder))?;
        }
        formatter.write_str(&escape(&self.name))?;
        (self.snapshot.iter()).try_for_each(|name| write!(formatter, "@{}", escape(name)))
    }
}

fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_LENGTH).contains(&text.len()) && !text.contains(is_unprintable)
}

/// Its errors do not repeat the text, which may be QEMU's form with a key in it.
fn parse_image(text: &str) -> Result<RbdImage, Invalid> {
    let text = text.trim();
    let text = text.strip_prefix("rbd:").unwrap_or(text);
    if text.contains('=') && text.contains(':') {
        return Err(Invalid::new(
            "an image's name takes no options",
            "write POOL/NAME, and set `conf` and `user` beside it",
        ));
    }
    let (path, snapshot) = (text.split_once('@')).map_or((text, None), |it| (it.0, Some(it.1)));
    let parts = Vec::from_iter(path.split('/'));
    let are_names = parts.iter().copied().chain(snapshot).all(is_name)
        && !snapshot.is_some_and(|name| name.contains(['@', '/']));
    let (pool, namespace, name) = match parts[..] {
        [name] if are_names => (DEFAULT_POOL, None, name),
        [pool, name] if are_names => (pool, None, name),
        [pool, namespace, name] if are_names => (pool, Some(namespace), name),
        _ => {
            return Err(Invalid::new(
                "this is not the name of an RBD image",
                "write POOL/NAME, POOL/NAMESPACE/NAME or POOL/NAME@SNAPSHOT",
            ));
        }
    };
    Ok(RbdImage {
        pool: pool.into(),
        namespace: namespace.map(Into::into),
        name: name.into(),
        snapshot: snapshot.map(Into::into),
    })
}

fn parse_user(text: &str) -> Result<String, Invalid> {
    let text = text.trim();
    match text.strip_prefix("client.").unwrap_or(text) {
        user if is_name(user) => Ok(user.into()),
        _ => Err(Invalid::new(
            "this is not the name of a Ceph user",
            "write one such as \"iserd\"; `ceph auth ls` lists them",
        )),
    }
}

pub(super) fn validate(field: &Field<TextOr<spec::Rbd>>) -> Option<Rbd> {
    if !field.is_set() {
        return None;
    }
    let (image, table) = field.split();
    let image = image.unwrap_or_else(|| key!(table.image).required("\"POOL/NAME\""));
    let (conf, user) = (key!(table.conf).path(), key!(table.user).parse(parse_user));
    Some(Rbd {
        conf,
        user: user.unwrap_or_else(|| DEFAULT_USER.into()),
        image: image.parse(parse_image)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_named_as_for_the_rbd_tool() {
        for (typed, whole) in [
            ("vm1", "rbd/vm1"),
            (" disks/vm1 ", "disks/vm1"),
            ("rbd:disks/vm1", "disks/vm1"),
            ("disks/tenant/vm1@monday", "disks/tenant/vm1@monday"),
        ] {
            assert_eq!(parse_image(typed).unwrap().to_string(), whole);
        }
        for wrong in ["", "disks/", "/dev/rbd0", "a/b/c/d", "a@", "a@b@c", "a\0b"] {
            assert!(parse_image(wrong).is_err(), "{wrong:?}");
        }
        let refusal = parse_image("rbd:disks/vm1:id=admin:key=AQDsecret==").unwrap_err();
        assert!(!refusal.to_string().contains("AQD"));
    }
}
