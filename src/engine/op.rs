//! A typed function for each row in `csrc/include/iserd/operations`, where they are documented.
//!
//! For example, the row of `PEER_IN_DOUBT` gives
//! `fn peer_in_doubt(&Handle, &sys::iserd_write_origin) -> Call<sys::iserd_in_doubt>`.

use super::call::{Call, Handle, Operation, Reply};
use super::{Reactor, sys};

/// The Rust type of a C type, or of a row's result.
#[rustfmt::skip]
macro_rules! rust_type {
    (struct $name:ident) => { sys::$name };
    (uint32_t) => { u32 };
    (uint64_t) => { u64 };
    (NONE) => { () };
    (HANDLE) => { Handle };
    (BYTES) => { Reply };
    (VALUE $($c_type:ident)+) => { rust_type!($($c_type)+) };
    (VALUE_AND_BYTES $($c_type:ident)+) => { (rust_type!($($c_type)+), Vec<u8>) };
}

/// The function that makes a row's result of its reply.
#[rustfmt::skip]
macro_rules! decoder {
    (NONE) => { drop };
    (HANDLE) => { Reply::into_handle };
    (BYTES) => { |reply| reply };
    (VALUE) => { |reply| decoder!(VALUE_AND_BYTES)(reply).0 };
    (VALUE_AND_BYTES) => {
        // SAFETY: the table's types hold only integers, so any bytes are a value.
        |reply: Reply| unsafe { reply.split() }
    };
}

/// The type of the parameter that stands for a row's object, and then the handle that it gives.
#[rustfmt::skip]
macro_rules! recipient {
    ($life:lifetime NONE) => { &$life Reactor };
    ($life:lifetime ON_OR_NONE) => { (&$life Reactor, Option<&$life Handle>) };
    ($life:lifetime $any_handle:ident) => { &$life Handle };
    ($on:ident, NONE) => { $on.handle() };
    ($on:ident, ON_OR_NONE) => { $on.1.unwrap_or($on.0.handle()) };
    ($on:ident, $any_handle:ident) => { $on };
}

macro_rules! operations {
    ($(OP(
        $code:ident,
        $name:ident,
        $on:ident $(($kind:ident))?,
        $takes:ident $(($($args:ident)+))?,
        $gives:ident $(($($result:ident)+))?
    ))*) => {
        /// Numbered in the table's order, like `enum iserd_op`.
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Code { $($code),* }

        $(pub fn $name<'a>(
            on: recipient!('a $on)
            $(, args: &'a rust_type!($($args)+))?
        ) -> Call<'a, rust_type!($gives $($($result)+)?)> {
            let operation = Operation { code: Code::$code as u32, name: stringify!($code) };
            Call::new(recipient!(on, $on), operation, decoder!($gives))
                $(.args::<rust_type!($($args)+)>(args))?
        })*
    };
}

include!(concat!(env!("OUT_DIR"), "/operations.rs"));
