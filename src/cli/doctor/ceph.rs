//! The RBD images of a config: each is opened as the daemon would open it, and is left as it is.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::time::timeout;

use super::Report;
use crate::config::{self, Config, Rbd};
use crate::engine::ceph::CephClient;
use crate::engine::{Engine, Error};
use crate::text::format_size;

const TIMEOUT: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 16;
const LIST_POOLS: &str = r#"{"prefix": "osd pool ls", "detail": "detail", "format": "json"}"#;

#[derive(Deserialize)]
struct Pool {
    #[serde(alias = "pool")]
    pool_id: i64,
    flags_names: String,
}

/// Returns the image's size, and whether one of its pools is full.
async fn inspect(client: &CephClient, rbd: &Rbd) -> Result<(u64, bool), Error> {
    let image = client.open(rbd).await?;
    let pools = serde_json::from_slice::<Vec<Pool>>(&client.ask_monitors(LIST_POOLS).await?);
    let is_full = |pool: &Pool| {
        image.pools.contains(&pool.pool_id)
            && pool.flags_names.split(',').any(|flag| flag == "full")
    };
    Ok((
        image.size,
        pools.map_err(std::io::Error::from)?.iter().any(is_full),
    ))
}

/// Fails with the cause, and after a semicolon the remedy.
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
    match found.map_err(|it| it.message)? {
        (_, true) => {
            Err("its pool is full, so writes that need room fail; free or add space".into())
        }
        (size, false) => Ok(size),
    }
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
