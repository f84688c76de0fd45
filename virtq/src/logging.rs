//! Reports to the `log` crate. Without the `log` cargo feature, the macros add no code.
//!
//! A logger may take a lock, so nothing logs in a call that an interrupt handler may make, or under a spin lock.

cfg_select! {
    feature = "log" => {
        use core::task::Poll;

        use crate::error::Error;
        use crate::wire::DeviceType;

        /// Evaluates a function's `$body`, and logs its error. The first argument names a `DeviceType` constant,
        /// or is an expression that is evaluated only for an error.
        macro_rules! log_errors {
            ($constant:ident, $($body:tt)+) => {
                log_errors!($crate::DeviceType::$constant, $($body)+)
            };
            ($device_type:expr, async $body:block) => {
                $crate::logging::Outcome::log_error(async $body.await, || $device_type)
            };
            ($device_type:expr, $body:expr) => {
                $crate::logging::Outcome::log_error($crate::logging::call_once(|| $body), || $device_type)
            };
        }

        /// A closure that is called directly would be `FnMut`, and could not return a borrow.
        #[inline(always)]
        pub(crate) fn call_once<T>(body: impl FnOnce() -> T) -> T {
            body()
        }

        pub(crate) trait Outcome {
            fn log_error(self, get_device_type: impl FnOnce() -> DeviceType) -> Self;
        }

        impl<T> Outcome for Result<T, Error> {
            #[inline(always)]
            fn log_error(self, get_device_type: impl FnOnce() -> DeviceType) -> Self {
                self.inspect_err(|&error| log_error(get_device_type(), error))
            }
        }

        impl<T> Outcome for Poll<Result<T, Error>> {
            #[inline(always)]
            fn log_error(self, get_device_type: impl FnOnce() -> DeviceType) -> Self {
                self.map(|result| result.log_error(get_device_type))
            }
        }

        #[cold]
        pub(crate) fn log_error(device_type: DeviceType, error: Error) {
            log::error!(target: "virtq", "{device_type} device: {error}");
        }
    }
    _ => {
        macro_rules! log_errors {
            ($device_type:expr, async $body:block) => { $body };
            ($device_type:expr, $body:expr) => { $body };
        }
    }
}

pub(crate) use log_errors;
