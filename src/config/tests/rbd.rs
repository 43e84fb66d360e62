//! LUNs in Ceph, and the keys of gateways.

use std::path::Path;

use super::{TARGET, errors, valid};

#[test]
fn an_image_has_cephs_defaults_and_no_cache() {
    let luns = "lun = [{ id = 1, rbd = 'disks/a', wwid = 'naa.3a7816bf8f01cfea' },
        { id = 2, rbd = { image = 'disks/a@then', conf = 'ceph.conf', user = 'client.iserd' } }]";
    let config = valid(&format!("{TARGET}{luns}"));
    let [image, snapshot] = &config.targets[0].luns[..] else {
        panic!("there are two LUNs");
    };
    let (first, second) = (image.rbd.as_ref().unwrap(), snapshot.rbd.as_ref().unwrap());
    assert_eq!((first.conf.as_deref(), &*first.user), (None, "admin"));
    assert_eq!(
        second.conf.as_deref(),
        Some(Path::new("/etc/iserd/ceph.conf"))
    );
    assert_eq!(second.user, "iserd");
    assert!(!image.write_cache && !image.read_only && snapshot.read_only);
}

#[test]
fn mistakes_are_named() {
    for (rest, words) in [
        (
            "lun = [{ id = 1, rbd = 'a/b', path = '/a' }]",
            "name two stores",
        ),
        (
            "lun = [{ id = 1, rbd = 'a/b', direct = true }]",
            "page cache",
        ),
        (
            "lun = [{ id = 1, rbd = 'a/b@c', read_only = false }]",
            "cannot be written",
        ),
        (
            "lun = [{ id = 1, rbd = 'a/b@c', size = '1G' }]",
            "cannot enlarge",
        ),
        ("lun = [{ id = 1, rbd = '/dev/rbd0' }]", "POOL/NAME"),
        (
            "lun = [{ id = 1, rbd = { conf = '/a' } }]",
            "has no `image`",
        ),
        (
            "lun = [{ id = 1, rbd = { image = 'a/b', usr = 'c' } }]",
            "did you mean `user`?",
        ),
        (
            "lun = [{ id = 1, rbd = 'rbd/b' }, { id = 2, rbd = 'b' }]",
            "rbd/b is already used",
        ),
        ("portal_group = 0", "from 1 to 32767"),
    ] {
        let found = errors(&format!("{TARGET}{rest}"));
        assert!(
            matches!(&found[..], [error] if error.contains(words)),
            "{rest}: {found:?}"
        );
    }
}

#[test]
fn tags_in_advertise_count_only_on_a_gateway() {
    let advertise =
        "advertise = ['a:3260,2', '[::1]:1,3', 'iscsi://b:1,4', 'c,3260,5', 'd,3260', 'e']\n";
    let tags = |keys: &str| {
        let config = valid(&format!("{TARGET}{advertise}{keys}"));
        Vec::from_iter(config.targets[0].advertise.iter().map(|it| it.portal_group))
    };
    assert_eq!(
        tags("portal_group = 1"),
        [Some(2), Some(3), Some(4), Some(5), None, None]
    );
    assert_eq!(tags(""), [None; 6]);
}
