//! iSCSI logins, over TCP or iSER: to a target, and for discovery.

mod negotiate;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::sleep;

use self::negotiate::{Opened, exchange, open};
use super::Failure;
use super::transport::{Caller, LoggedIn, Login, Scope};
use crate::config::{Chap, Portal, SessionOptions};
use crate::engine::{Carrier, Peer, sys};
use crate::proto::login::LoginError;
use crate::proto::login::initiator::Settings;
use crate::proto::send_targets::{self, Listing, Query};

/// Lets an iSER target see its last Send complete. LIO logs a failure if the close overtakes that.
const PAUSE_AFTER_DISCOVERY: Duration = Duration::from_millis(100);

fn discovery_settings(
    caller: &Caller,
    portal: &Portal,
    chap: Option<&Chap>,
    isid: [u8; 6],
) -> Settings {
    Settings {
        initiator_name: caller.identity.initiator_name.clone(),
        target_name: None,
        isid,
        iser: Carrier::of(portal.transport, &caller.engine) != Carrier::Tcp,
        header_digest: false,
        data_digest: false,
        chap: chap.cloned(),
    }
}

pub(super) async fn log_in(login: &Login, peer: &Peer) -> Result<LoggedIn, Failure> {
    let Login {
        caller,
        portal,
        options,
        ..
    } = login;
    let mut settings = Settings {
        target_name: Some(login.target.spelled().to_owned()),
        header_digest: options.header_digest,
        data_digest: options.data_digest,
        ..discovery_settings(caller, portal, options.chap.as_ref(), login.session_id)
    };
    let mut opened = open(caller, Some(peer), portal, options, &settings).await;
    // Names ignore case, but LIO and tgt compare bytes, and their administrators may have used either.
    if let Err(Failure {
        login: Some(LoginError::Refused(status)),
        ..
    }) = &opened
        && status.may_mean_unknown_name()
        && login.target.spelled() != login.target.as_str()
    {
        settings.target_name = Some(login.target.to_string());
        opened = open(caller, Some(peer), portal, options, &settings).await;
    }
    let opened = opened?;
    let args = sys::iserd_start_initiator_args {
        timeouts: login.timeouts(),
        params: opened.session.params.into(),
    };
    let link = opened.connection.into_link(&args).await?;
    Ok(LoggedIn {
        link,
        scope: Some(Scope::PortalGroup(opened.session.portal_group)),
        moved_to: opened.moved_to,
    })
}

/// Asks a portal for its targets. Also returns the address at which it answered.
pub(super) async fn send_targets(
    caller: &Caller,
    portal: &Portal,
    options: &SessionOptions,
    chap: Option<&Chap>,
) -> Result<(Listing, SocketAddr), Failure> {
    let settings = discovery_settings(caller, portal, chap, caller.session_id(portal, "", 0));
    let Opened {
        connection,
        address,
        ..
    } = open(caller, None, portal, options, &settings).await?;
    let (mut query, first) = Query::start();
    let mut request = Some(first);
    let listing = loop {
        match query.handle_response(&exchange(&connection, request.as_ref()).await?)? {
            send_targets::Step::Send(next) => request = Some(next),
            send_targets::Step::Wait => request = None,
            send_targets::Step::Done(listing) => break listing,
        }
    };
    // No Logout: Linux sends none in discovery, and over iSER one crashes SCST's kernel.
    if settings.iser {
        sleep(PAUSE_AFTER_DISCOVERY).await;
    }
    connection.0.close().await;
    Ok((listing, address))
}
