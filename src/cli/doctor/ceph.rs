//! The RBD images of a config: each is opened as the daemon would open it, and is left as it is.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::time::timeout;

use super::Report;
use crate::config::{self, Config, Rbd};
use crate::engine::Engine;
use crate::engine::ceph::CephClient;
use crate::text::{escape, format_size};

const TIMEOUT: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 16;
const LIST_POOLS: &str = r#"{"prefix": "osd pool ls", "detail": "detail", "format": "json"}"#;
/// The monitors check the permission first, and then refuse the address.
const BLOCKLIST_NOBODY: &str =
    r#"{"prefix": "osd blocklist", "blocklistop": "add", "addr": "nobody/0"}"#;

#[derive(Deserialize)]
struct Pool {
    #[serde(alias = "pool")]
    pool_id: i64,
    flags_names: String,
}

/// Returns the image's size. Fails with the cause, and after a semicolon the remedy.
async fn inspect(client: &CephClient, rbd: &Rbd) -> Result<u64, String> {
    let image = client.open(rbd).await.map_err(|it| it.message)?;
    let refusal = client.ask_monitors(BLOCKLIST_NOBODY).await.err();
    if rbd.image.snapshot.is_none()
        && refusal.is_some_and(|it| matches!(it.code, libc::EACCES | libc::EPERM))
    {
        return Err("the user may not blocklist, so no gateway could take over after a crash; give it mon 'profile rbd'".into());
    }
    let pools = client
        .ask_monitors(LIST_POOLS)
        .await
        .map_err(|it| it.message)?;
    let pools: Vec<Pool> = serde_json::from_slice(&pools).map_err(|it| escape(&it.to_string()))?;
    let is_full = |pool: &Pool| {
        image.pools.contains(&pool.pool_id)
            && pool.flags_names.split(',').any(|flag| flag == "full")
    };
    match pools.iter().any(is_full) {
        true => Err("its pool is full, so writes that need room fail; free or add space".into()),
        false => Ok(image.size),
    }
}

async fn examine(engine: &Engine, rbd: &Rbd) -> Result<u64, String> {
    let client = CephClient::create(&engine.place())
        .await
        .map_err(|it| it.message)?;
    let Ok(found) = timeout(TIMEOUT, inspect(&client, rbd)).await else {
        let seconds = TIMEOUT.as_secs();
        return Err(format!(
            "Ceph has not answered for {seconds} s; check the network, and `ceph status`"
        ));
    };
    // An image counts as in use for a while after a client has left it without a word.
    let closed = client.closed();
    drop(client);
    let _ = timeout(TIMEOUT, closed).await;
    found
}

pub async fn check(report: &mut Report, config: &Config) -> std::io::Result<()> {
    let luns = config.targets.iter().flat_map(|target| &target.luns);
    let stores = Vec::from_iter(luns.filter_map(|lun| lun.rbd.as_ref()));
    if stores.is_empty() {
        return Ok(());
    }
    let engine = &Engine::start(&config::Engine {
        reactors: 1,
        ..Default::default()
    })?;
    let examined =
        stream::iter(stores).map(|rbd| async move { (&rbd.image, examine(engine, rbd).await) });
    let mut examined = examined.buffered(AT_ONCE);
    while let Some((image, found)) = examined.next().await {
        match found {
            Ok(size) => report.ok(format_args!(
                "the RBD image {image} is within reach, and has {}",
                format_size(size)
            )),
            Err(text) => {
                let (cause, remedy) = text
                    .rsplit_once("; ")
                    .unwrap_or((&text, "check `ceph status`"));
                report.problem(
                    format_args!("cannot use the RBD image {image}: {cause}"),
                    remedy,
                );
            }
        }
    }
    Ok(())
}
