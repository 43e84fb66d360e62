//! The initiator's login against scripted targets.

use super::{assert_says, chap, pairs, settings, wire};
use crate::proto::login::initiator::{InitiatorLogin, Session, Settings, Step};
use crate::proto::login::{LoginError, MAX_ROUNDS, Params};
use crate::proto::pdu::{Pdu, opcode};

const NO_CHAP: (u8, &str) = (0x81, "AuthMethod=None TargetPortalGroupTag=1");
const CHAP: (u8, &str) = (0x00, "AuthMethod=CHAP");
/// With the secret "b", the response is the MD5 of "abc".
const CHALLENGE: (u8, &str) = (0x00, "CHAP_A=5 CHAP_I=97 CHAP_C=0x63");
const RESPONSE: &str = "CHAP_R=0x900150983cd24fb0d6963f7d28e17f72";

fn response(flags: u8, text: &str) -> Pdu {
    Pdu::new(opcode::LOGIN_RESPONSE, flags, 0).with_data(wire(text))
}

/// Plays the responses, and returns the step after the last.
fn play(settings: Settings, script: &[(u8, &str)]) -> Result<Step, LoginError> {
    let (mut login, first) = InitiatorLogin::start(settings);
    script
        .iter()
        .try_fold(Step::Send(first), |step, (flags, text)| {
            assert!(matches!(step, Step::Send(_)));
            login.handle_response(&response(*flags, text))
        })
}

fn sent(step: Result<Step, LoginError>) -> (u8, String) {
    match step {
        Ok(Step::Send(request)) => (request.header[1], pairs(&request)),
        other => panic!("{other:?}"),
    }
}

fn session(step: Result<Step, LoginError>) -> Session {
    match step {
        Ok(Step::Done(session)) => session,
        other => panic!("{other:?}"),
    }
}

fn fail(status: u16, text: &str) -> Result<Step, LoginError> {
    let mut refusal = response(0, text);
    refusal.header[36..38].copy_from_slice(&status.to_be_bytes());
    InitiatorLogin::start(settings())
        .0
        .handle_response(&refusal)
}

fn iser() -> Settings {
    Settings {
        iser: true,
        ..settings()
    }
}

fn discovery() -> Settings {
    Settings {
        target_name: None,
        ..settings()
    }
}

fn with_chap(target_secret: Option<&str>) -> Settings {
    Settings {
        chap: Some(chap("b", target_secret)),
        ..settings()
    }
}

#[test]
fn the_first_request_has_the_standards_layout() {
    let (_, request) = InitiatorLogin::start(settings());
    let mut expected = [0; 48];
    expected[..14].copy_from_slice(&[0x43, 0x81, 0, 0, 0, 0, 0, 0, 0x80, 1, 2, 3, 4, 5]);
    assert_eq!(request.header, expected);
}

/// The answer is that of tgt 1.0.85, which declares no segment length.
#[test]
fn tgts_answer_is_understood() {
    let answer = "HeaderDigest=None DataDigest=None DefaultTime2Wait=2 DefaultTime2Retain=0 \
        IFMarker=No OFMarker=No ErrorRecoveryLevel=0 InitialR2T=Yes ImmediateData=Yes \
        MaxBurstLength=262144 FirstBurstLength=65536 MaxOutstandingR2T=1 MaxConnections=1 \
        DataPDUInOrder=Yes DataSequenceInOrder=Yes";
    let session = session(play(settings(), &[NO_CHAP, (0x87, answer)]));
    let expected = Params {
        max_send_segment: 8192,
        max_recv_segment: 524_288,
        first_burst: 65536,
        max_burst: 262_144,
        header_digest: false,
        data_digest: false,
        initial_r2t: true,
        immediate_data: true,
    };
    assert_eq!((session.params, session.portal_group), (expected, Some(1)));
}

#[test]
fn iser_keys_go_to_normal_iser_sessions_only() {
    let offer = |settings| sent(play(settings, &[NO_CHAP])).1;
    assert!(offer(iser()).ends_with(
        "RDMAExtensions=Yes InitiatorRecvDataSegmentLength=8192 TargetRecvDataSegmentLength=8192"
    ));
    let discovery = offer(Settings {
        target_name: None,
        ..iser()
    });
    assert!(discovery.ends_with("ErrorRecoveryLevel=0 MaxRecvDataSegmentLength=8192"));
    assert!(!offer(settings()).contains("RDMA"));
    for answer in ["RDMAExtensions=No", "RDMAExtensions=NotUnderstood"] {
        let error = play(iser(), &[NO_CHAP, (0x87, answer)]).unwrap_err();
        assert_eq!(error, LoginError::IserDeclined);
    }
}

#[test]
fn the_targets_proposals_are_answered_and_not_offered_again() {
    let early = (
        0x81,
        "AuthMethod=None InitialR2T=No MaxBurstLength=4096 X-com.example=1",
    );
    let (_, offer) = sent(play(settings(), &[early]));
    assert!(offer.starts_with("InitialR2T=Yes MaxBurstLength=4096 X-com.example=NotUnderstood"));
    assert_eq!(offer.matches("MaxBurstLength").count(), 1);

    let late = (0x04, "MaxOutstandingR2T=8 TargetAlias=x IFMarker=Reject");
    assert_eq!(
        sent(play(discovery(), &[NO_CHAP, late])),
        (0x87, "MaxOutstandingR2T=1".into())
    );
}

#[test]
fn declined_keys_take_safe_values() {
    let answer = "ImmediateData=Reject FirstBurstLength=Irrelevant MaxBurstLength=4096 \
        OFMarker=NotUnderstood TargetAlias=a\x1bb";
    let session = session(play(settings(), &[NO_CHAP, (0x87, answer)]));
    assert_eq!(
        (session.params.immediate_data, session.params.first_burst),
        (false, 4096)
    );
    assert_eq!(session.alias.unwrap(), r"a\u{1b}b");
}

fn params(settings: Settings, answer: &str) -> Params {
    session(play(settings, &[NO_CHAP, (0x87, answer)])).params
}

#[test]
fn an_answer_that_cannot_matter_changes_nothing() {
    for answer in [
        "InitialR2T=No",
        "InitialR2T=perhaps",
        "DataPDUInOrder=No DataSequenceInOrder=No",
        "MaxOutstandingR2T=16 MaxConnections=8",
        "MaxOutstandingR2T=0 MaxConnections=",
        "IFMarker=Yes OFMarker=Yes",
        "DefaultTime2Wait=-1 DefaultTime2Retain=60",
        "MaxBurstLength=0",
        "ImmediateData=YES HeaderDigest=none DataDigest=NOTUNDERSTOOD",
        "ErrorRecoveryLevel=Irrelevant",
        "TargetAlias=a TargetAlias=b",
    ] {
        for settings in [settings, iser] {
            assert_eq!(
                params(settings(), answer),
                params(settings(), ""),
                "{answer}"
            );
        }
    }
    let unused = "ErrorRecoveryLevel=2 MaxRecvDataSegmentLength=0 FirstBurstLength=x";
    assert_eq!(params(discovery(), unused).max_send_segment, 8192);
    assert_eq!(
        params(iser(), "MaxRecvDataSegmentLength=0").max_send_segment,
        8192
    );
}

#[test]
fn lengths_stay_within_both_the_offer_and_the_answer() {
    for (answer, first_burst, segment) in [
        (
            "FirstBurstLength=16777215 MaxBurstLength=0xffffffffff",
            524_288,
            8192,
        ),
        ("FirstBurstLength=65536 MaxBurstLength=4096", 4096, 8192),
        ("FirstBurstLength=4096 FirstBurstLength=8192", 4096, 8192),
        ("FirstBurstLength=8192 FirstBurstLength=4096", 4096, 8192),
        ("MaxRecvDataSegmentLength=256", 65536, 256),
        (
            "MaxRecvDataSegmentLength=1024 MaxRecvDataSegmentLength=2048",
            65536,
            1024,
        ),
    ] {
        let params = params(settings(), answer);
        assert_eq!(
            (params.first_burst, params.max_send_segment),
            (first_burst, segment),
            "{answer}"
        );
        assert!(params.immediate_data);
    }
    let large = params(
        iser(),
        "TargetRecvDataSegmentLength=262144 InitiatorRecvDataSegmentLength=262144",
    );
    assert_eq!(
        (large.max_send_segment, large.max_recv_segment),
        (8192, 8192)
    );
}

#[test]
fn no_data_goes_unasked_without_a_known_limit() {
    for answer in [
        "FirstBurstLength=0",
        "FirstBurstLength=many",
        "FirstBurstLength=Reject",
        "ImmediateData=1",
        "ImmediateData=No ImmediateData=Yes",
        "TargetRecvDataSegmentLength=0",
    ] {
        assert!(!params(iser(), answer).immediate_data, "{answer}");
    }
}

#[test]
fn an_answer_on_which_data_depends_is_refused() {
    for answer in [
        "ErrorRecoveryLevel=1",
        "MaxRecvDataSegmentLength=0",
        "HeaderDigest=MD5",
        "HeaderDigest=None,CRC32C",
        "DataDigest=CRC32C DataDigest=None",
        "AuthMethod=None AuthMethod=CHAP",
    ] {
        let error = play(settings(), &[NO_CHAP, (0x87, answer)]).unwrap_err();
        assert_says(error, answer.split('=').next().unwrap());
    }
}

#[test]
fn any_portal_group_tag_will_do() {
    for (tags, group) in [
        ("0x10", Some(16)),
        ("65537", Some(1)),
        ("", None),
        ("1 TargetPortalGroupTag=2", Some(2)),
    ] {
        let answer = format!("TargetPortalGroupTag={tags}");
        assert_eq!(
            session(play(settings(), &[(0x83, &answer)])).portal_group,
            group
        );
    }
}

#[test]
fn a_target_may_skip_a_stage_that_proves_nothing() {
    for script in [
        &[(0x83, "AuthMethod=None")][..],
        &[(0x83, "AuthMethod=None,CHAP")],
        &[(0x83, "AuthMethod=Reject")],
        &[(0x87, "MaxBurstLength=65536")],
        &[(0x04, ""), (0x87, "")],
        &[(0x81, "AuthMethod=NotUnderstood"), (0xc7, "")],
    ] {
        assert_eq!(session(play(settings(), script)).params.first_burst, 65536);
    }
    let echoed = (0x00, "AuthMethod=CHAP,None");
    session(play(with_chap(None), &[echoed, CHALLENGE, (0x83, "")]));
    let error = play(with_chap(Some("c")), &[(0x83, "AuthMethod=Reject")]).unwrap_err();
    assert_eq!(error, LoginError::MutualChapSkipped);
    let error = play(with_chap(Some("c")), &[CHAP, CHALLENGE, (0x83, "")]).unwrap_err();
    assert_eq!(error, LoginError::MutualChapSkipped);
    assert_says(
        play(settings(), &[NO_CHAP, (0x83, "")]).unwrap_err(),
        "another stage",
    );
    let digest = Settings {
        header_digest: true,
        ..settings()
    };
    assert_eq!(
        play(digest, &[(0x83, "")]).unwrap_err(),
        LoginError::DigestDeclined("header")
    );
}

#[test]
fn a_challenge_has_many_spellings() {
    let proof = |challenge| {
        sent(play(
            with_chap(None),
            &[(0, "AuthMethod=chap"), (0, challenge)],
        ))
        .1
    };
    for challenge in [
        "CHAP_C=0bYw=== CHAP_I=0x61 CHAP_A=0x5",
        "CHAP_A=9,5 CHAP_I=97 CHAP_C=0BYx",
    ] {
        assert!(proof(challenge).ends_with(RESPONSE), "{challenge}");
    }
    assert_eq!(
        proof("CHAP_A=5 CHAP_I=-2 CHAP_C=0x3"),
        proof("CHAP_A=5 CHAP_I=254 CHAP_C=0x03")
    );
}

#[test]
fn digests_are_never_changed_silently() {
    let wanted = || Settings {
        data_digest: true,
        ..settings()
    };
    for (settings, answer, remedy) in [
        (wanted(), "DataDigest=None", "remove `data_digest`"),
        (wanted(), "DataDigest=Reject", "remove `data_digest`"),
        (wanted(), "", "remove `data_digest`"),
        (
            settings(),
            "HeaderDigest=CRC32C",
            "set `header_digest = true`",
        ),
        (
            settings(),
            "HeaderDigest=Reject",
            "set `header_digest = true`",
        ),
        (iser(), "HeaderDigest=CRC32C", "not offered"),
    ] {
        assert_says(
            play(settings, &[NO_CHAP, (0x87, answer)]).unwrap_err(),
            remedy,
        );
    }
}

#[test]
fn discovery_takes_the_digests_that_the_target_picks() {
    let offer = sent(play(discovery(), &[NO_CHAP])).1;
    assert!(offer.starts_with("HeaderDigest=None,CRC32C DataDigest=None,CRC32C"));
    for (answer, expected) in [
        ("HeaderDigest=CRC32C DataDigest=Reject", (true, false)),
        ("HeaderDigest=None,CRC32C DataDigest=CRC32C", (false, true)),
        ("", (false, false)),
    ] {
        let params = params(discovery(), answer);
        assert_eq!((params.header_digest, params.data_digest), expected);
    }
    let early = play(discovery(), &[(0x81, "DataDigest=CRC32C")]);
    assert!(sent(early).1.starts_with("DataDigest=CRC32C HeaderDigest="));
}

#[test]
fn one_way_chap_gives_the_standards_response() {
    let settings = Settings {
        chap: Some(chap("b", None)),
        ..settings()
    };
    let proof = sent(play(settings, &[CHAP, CHALLENGE]));
    assert_eq!(proof, (0x81, format!("CHAP_N=host {RESPONSE}")));
}

#[test]
fn a_target_cannot_get_round_mutual_chap() {
    use LoginError::{MutualChapFailed, MutualChapSkipped, Reflected};
    let reflected = format!("CHAP_N=store {RESPONSE}");
    let scripts: [(&[_], _); 10] = [
        (&[NO_CHAP], MutualChapSkipped),
        (&[(0x81, "")], MutualChapSkipped),
        (&[(0x81, CHAP.1)], MutualChapSkipped),
        (&[(0x83, "")], MutualChapSkipped),
        (&[CHAP, (0x81, CHALLENGE.1)], MutualChapSkipped),
        (&[CHAP, CHALLENGE, (0x81, "")], MutualChapSkipped),
        (
            &[CHAP, CHALLENGE, (0x00, "AuthMethod=None")],
            MutualChapSkipped,
        ),
        (
            &[CHAP, CHALLENGE, (0x81, "CHAP_N=store")],
            MutualChapSkipped,
        ),
        (
            &[CHAP, CHALLENGE, (0x81, "CHAP_N=store CHAP_R=0x00")],
            MutualChapFailed,
        ),
        (&[CHAP, CHALLENGE, (0x81, &reflected)], Reflected),
    ];
    let mutual = || Settings {
        chap: Some(chap("b", Some("c"))),
        ..settings()
    };
    for (script, expected) in scripts {
        assert_eq!(play(mutual(), script).unwrap_err(), expected, "{script:?}");
    }
    assert_says(play(mutual(), &[(0x87, "")]).unwrap_err(), "another stage");
}

#[test]
fn redirects_carry_their_address() {
    let text = "TargetAddress=[ TargetAddress=[::1]:3261,2 TargetAddress=b";
    for (status, expected) in [(0x0101, true), (0x0102, false)] {
        let Ok(Step::Redirect { temporary, address }) = fail(status, text) else {
            panic!("no redirect");
        };
        assert_eq!(
            (temporary, &*address.host, address.port),
            (expected, "::1", 3261)
        );
    }
    assert_says(fail(0x0101, "").unwrap_err(), "left out TargetAddress");
}

#[test]
fn refusals_say_why_and_whether_to_retry() {
    for (status, words, transient) in [
        (0x0201, "requires CHAP", false),
        (0x0202, "access list", false),
        (0x0203, "`iserd discover`", true),
        (0x0204, "removed", false),
        (0x02ff, "status 0x02ff", false),
        (0x0301, "not found or is not in service", true),
        (0x0302, "out of resources", true),
    ] {
        let error = fail(status, "").unwrap_err();
        assert_eq!(error.is_transient(), transient, "{error}");
        assert_says(error, words);
    }
    // tgt says so with a successful response.
    let error = play(settings(), &[(0x00, "AuthMethod=Reject")]).unwrap_err();
    assert_eq!(error, LoginError::ChapRequired);
}

#[test]
fn a_login_cannot_go_on_for_ever() {
    assert_says(
        play(settings(), &[(0, ""); MAX_ROUNDS + 1]).unwrap_err(),
        "64 exchanges",
    );
    let piece = "a".repeat(8000);
    assert_says(
        play(settings(), &[(0x40, &*piece); 5]).unwrap_err(),
        "32 KiB",
    );
}
