//! What a gateway that is not the owner makes of one round of answers. No I/O.
//!
//! This only keeps gateways from getting in each other's way. The lock and the blocklist keep the data safe,
//! whatever is decided here.

use super::disputes::Disputes;
use super::messages::{Answer, Peer, Role, Verdict};

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    /// Another gateway has the LUN, or is about to.
    StandBy,
    /// No owner has answered. That takes a second round, as a candidate.
    Suspect,
    /// With the disputes so far, if the owner has agreed.
    TakeOver(Option<Disputes>),
    /// The owner keeps the LUN, and says why.
    Refused(String),
    /// This gateway must not serve the LUN as it is configured.
    Unfit(String),
}

/// `own` is as the other gateways saw it in this round. `mismatch` is kept from one round to the next, so that
/// hosts do not get another disk while the owner restarts.
pub fn decide(own: &Peer, answers: &[Answer], mismatch: &mut Option<String>) -> Decision {
    let (echoes, others): (Vec<_>, Vec<_>) =
        (answers.iter()).partition(|it| it.from.instance == own.instance);
    let group = own.portal_group;
    if others.iter().any(|it| it.from.portal_group == group) {
        return Decision::Unfit(format!(
            "another gateway of this image has portal_group = {group} too; give each its own"
        ));
    }
    let owner = others.iter().find(|it| it.from.role == Role::Owner);
    if let Some(Answer { from, .. }) = owner {
        *mismatch = (from.shape != own.shape).then(|| {
            format!(
                "the gateway of portal group {} has shown another WWID or block size; give the LUN the same \
                 `wwid`, `serial` and `block_size` on every gateway, and reload",
                from.portal_group
            )
        });
    }
    if let Some(cause) = mismatch {
        return Decision::Unfit(cause.clone());
    }
    if let Some(owner) = owner {
        return match owner.verdict.clone() {
            Some(Verdict::Granted(disputes)) => Decision::TakeOver(Some(disputes)),
            Some(Verdict::Refused(reason)) => Decision::Refused(reason),
            None => Decision::StandBy,
        };
    }
    let is_candidate = own.role == Role::Candidate;
    let goes_first = |other: &&Answer| match other.from.role {
        Role::Candidate => !is_candidate || other.from.portal_group < group,
        role => role == Role::TakingOver,
    };
    // If its own answer is missing, the others' may have been lost in the same way.
    if echoes.is_empty() || others.iter().any(goes_first) {
        Decision::StandBy
    } else if is_candidate {
        Decision::TakeOver(None)
    } else {
        Decision::Suspect
    }
}

#[cfg(test)]
mod tests {
    use super::super::messages::Shape;
    use super::Decision::*;
    use super::Role::*;
    use super::*;

    fn answer(portal_group: u16, role: Role) -> Answer {
        let from = Peer {
            instance: portal_group.to_string(),
            portal_group,
            role,
            shape: Shape {
                wwid: "33".into(),
                block_size: 512,
            },
            revision: 0,
            is_aborting: false,
        };
        Answer {
            from,
            verdict: None,
        }
    }

    /// For the gateway of portal group 2.
    fn beside(role: Role, other: Answer) -> Decision {
        decide(&answer(2, role).from, &[answer(2, role), other], &mut None)
    }

    #[test]
    fn one_gateway_takes_over_after_two_rounds_without_an_owner() {
        for (own, group, other, expected) in [
            (Standby, 1, Owner, StandBy),
            (Candidate, 1, Owner, StandBy),
            (Standby, 1, Standby, Suspect),
            (Standby, 3, Candidate, StandBy),
            (Candidate, 1, Standby, TakeOver(None)),
            (Candidate, 1, Unavailable, TakeOver(None)),
            (Candidate, 1, Candidate, StandBy),
            (Candidate, 3, Candidate, TakeOver(None)),
            (Candidate, 3, TakingOver, StandBy),
        ] {
            assert_eq!(
                beside(own, answer(group, other)),
                expected,
                "{own:?} beside {other:?} {group}"
            );
        }
    }

    #[test]
    fn a_gateway_that_does_not_hear_itself_blames_nobody() {
        assert_eq!(decide(&answer(2, Candidate).from, &[], &mut None), StandBy);
    }

    #[test]
    fn the_owners_verdict_counts() {
        let with = |verdict| {
            beside(
                Candidate,
                Answer {
                    verdict: Some(verdict),
                    ..answer(1, Owner)
                },
            )
        };
        assert_eq!(
            with(Verdict::Granted(Disputes::default())),
            TakeOver(Some(Disputes::default()))
        );
        assert_eq!(with(Verdict::Refused("no".into())), Refused("no".into()));
    }

    #[test]
    fn a_mismatch_outlasts_the_owner_until_one_matches() {
        let (own, mut other, mut mismatch) = (answer(2, Candidate), answer(1, Owner), None);
        other.from.shape.wwid = "34".into();
        let mut round = |others: &[Answer]| {
            decide(
                &own.from,
                &[std::slice::from_ref(&own), others].concat(),
                &mut mismatch,
            )
        };
        assert!(matches!(round(&[other]), Unfit(_)));
        assert!(matches!(round(&[]), Unfit(_)));
        assert_eq!(round(&[answer(1, Owner)]), StandBy);
        assert_eq!(round(&[]), TakeOver(None));
    }

    #[test]
    fn gateways_whose_configs_clash_are_unfit() {
        let (mut twin, mut other) = (answer(2, Standby), answer(1, Owner));
        twin.from.instance = "twin".into();
        other.from.shape.block_size = 4096;
        assert!(matches!(beside(Candidate, twin), Unfit(why) if why.contains("portal_group")));
        assert!(matches!(beside(Candidate, other), Unfit(why) if why.contains("block_size")));
    }
}
