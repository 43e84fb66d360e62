use std::net::TcpListener;
use std::path::Path;

use super::*;
use crate::config::Config;
use crate::engine::{Carrier, IscsiConnection, endpoint};
use crate::proto::login::initiator::{InitiatorLogin, Settings};

const NAME: &str = "iqn.2026-01.test";

/// Each target is given as the end of its name, and its portals.
fn targets(described: &[(&str, &[&str])]) -> Vec<config::Target> {
    let section = |(name, listen): &(&str, &[&str])| {
        format!(
            "[[target]]\nname = '{NAME}:{name}'\nlisten = {listen:?}\nallow = ['*']\n\
             [[target.lun]]\nid = 1\nsize = '1MiB'\n"
        )
    };
    let text: String = described.iter().map(section).collect();
    let config = Config::parse(&text, Path::new("/iserd.toml"));
    config.unwrap().targets
}

fn free_portals<const N: usize>() -> [String; N] {
    let held = [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    held.map(|socket| format!("iscsi://{}", socket.local_addr().unwrap()))
}

fn service(reactors: usize) -> Service {
    let settings = config::Engine {
        reactors,
        ..Default::default()
    };
    Service::new(Engine::start(&settings).unwrap(), None)
}

fn reactors(service: &Service) -> Vec<u32> {
    let running = service.targets.values();
    running.map(|each| each.queues.first().index()).collect()
}

#[tokio::test]
async fn targets_share_a_reactor_only_through_portals() {
    let [one, two, three] = free_portals();
    let mut service = service(2);
    let chained = targets(&[
        ("a", &[&one]),
        ("b", &[&three]),
        ("c", &[&two]),
        ("d", &[&one, &two]),
    ]);
    service.apply(&chained).await.unwrap();
    assert_eq!(reactors(&service), [0, 1, 0, 0]);

    let joined = targets(&[("a", &[&one]), ("b", &[&one])]);
    let refused = service.apply(&joined).await;
    assert!(matches!(refused, Err(Error::Apart(..))), "{refused:?}");
    assert_eq!(service.watch().status().await.len(), 4);

    let swapped = targets(&[("a", &[&three]), ("b", &[&one])]);
    service.apply(&swapped).await.unwrap();
    assert_eq!(reactors(&service), [0, 1]);
    for target in service.watch().status().await {
        assert!(target.portals[0].listening, "{:?}", target.portals);
    }
    service.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_portal_has_the_most_queues_that_its_targets_ask_for_and_keeps_them() {
    let [one, two] = free_portals();
    let mut service = service(3);
    let with_queues = |described: &[(&str, &str, usize)]| {
        let target = |&(name, portal, queues): &(&str, &str, usize)| config::Target {
            queues,
            ..targets(&[(name, &[portal])]).remove(0)
        };
        Vec::from_iter(described.iter().map(target))
    };
    let counts = |service: &Service| {
        Vec::from_iter(service.targets.values().map(|it| it.queues.indices().len()))
    };
    let first = with_queues(&[("a", &one, 1), ("b", &one, 2), ("c", &two, 32)]);
    service.apply(&first).await.unwrap();
    assert_eq!(counts(&service), [2, 2, 3]);

    for (described, culprit, wanted) in [
        (&[("a", &*one, 3), ("b", &one, 2)][..], "a", 3),
        (&[("a", &one, 1), ("b", &one, 1)], "b", 1),
        (&[("a", &one, 1), ("d", &one, 3)], "d", 3),
    ] {
        let refusal = service.apply(&with_queues(described)).await.unwrap_err();
        let text = refusal.to_string();
        let expected = format!("`queues` of {NAME}:{culprit} cannot");
        assert!(
            text.contains(&expected) && text.contains(&format!("from 2 to {wanted}")),
            "{text}"
        );
    }

    // None of these changes a running target's reactors.
    let later = with_queues(&[("a", &one, 1), ("c", &two, 3)]);
    service.apply(&later).await.unwrap();
    assert_eq!(counts(&service), [2, 3]);
    let replaced = with_queues(&[("a", &one, 2), ("e", &two, 1)]);
    service.apply(&replaced).await.unwrap();
    assert_eq!(counts(&service), [2, 1]);
    for target in service.watch().status().await {
        assert!(target.portals[0].listening, "{:?}", target.portals);
    }
    service.shutdown().await.unwrap();
}

#[tokio::test]
async fn status_says_why_a_portal_is_down() {
    let [up] = free_portals();
    let mut service = service(1);
    let described = targets(&[("a", &[&up, "iscsi://192.0.2.77"])]);
    service.apply(&described).await.unwrap();
    let status = service.watch().status().await.remove(0);
    let [up, down] = &status.portals[..] else {
        panic!("{:?}", status.portals);
    };
    assert!(up.listening && up.last_error.is_none());
    assert!(!down.listening && down.last_error.as_ref().unwrap().contains("address"));
    assert_eq!((status.luns[0].size, status.initiators.len()), (1 << 20, 0));
    service.shutdown().await.unwrap();
    assert!(service.watch().status().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_simulated_engine_takes_every_portal_on_its_fabric() {
    let mut service = Service::new(Engine::simulated(1).unwrap(), None);
    let listen = ["iscsi://192.0.2.1", "iser+tcp://192.0.2.1"];
    service.apply(&targets(&[("a", &listen)])).await.unwrap();
    let portals = service.watch().status().await.remove(0).portals;
    let [only] = &portals[..] else {
        panic!("{portals:?}");
    };
    assert_eq!(only.portal, "iser://192.0.2.1".parse().unwrap());
    assert!(only.listening && only.last_error.is_none());
    assert!(service.lun(&format!("{NAME}:a"), 1).is_some());
    service.shutdown().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn idle_connections_on_a_fabric_fill_its_backlog_and_are_then_evicted() {
    let engine = Engine::simulated(1).unwrap();
    let mut service = Service::new(engine.clone(), None);
    let described = targets(&[("a", &["iser://192.0.2.1"])]);
    service.apply(&described).await.unwrap();
    let reactor = engine.place();
    let args = engine::ConnectArgs {
        endpoint: endpoint(Carrier::Sim, "192.0.2.1:3260".parse().unwrap(), false),
        ..Default::default()
    };
    let (_, request) = InitiatorLogin::start(Settings {
        initiator_name: format!("{NAME}:host"),
        iser: true,
        ..Default::default()
    });
    let connect = async || {
        let connection = IscsiConnection::connect(&reactor, None, &args, None).await?;
        connection.send(&request.to_bytes()).await?;
        Ok::<_, engine::Error>(connection)
    };

    let mut pending_logins = Vec::new();
    let rejection = loop {
        match connect().await {
            Ok(pending_login) => pending_logins.push(pending_login),
            Err(error) => break error,
        }
        assert!(pending_logins.len() < 1000);
    };
    // The listener's task has accepted one more, which waits for a login permit.
    assert_eq!(
        pending_logins.len(),
        listener::MAX_PENDING_LOGINS + 1 + listener::FABRIC_BACKLOG,
        "{rejection}"
    );
    // Long before their logins time out.
    tokio::time::sleep(Duration::from_secs(2)).await;
    connect().await.unwrap().receive().await.unwrap();
    pending_logins[0].receive().await.unwrap();
    assert!(pending_logins[0].receive().await.is_err());
    service.shutdown().await.unwrap();
}
