//! The report of a broken rule.

use std::any::Any;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::OnceLock;

use virtq::wire::QueueIndex;

use super::table::Rule;

/// A broken rule: the location, the offending values and the likely cause.
///
/// ```
/// use virtq_emu::{Violation, rules};
///
/// let violation = Violation::new(rules::BLK_FLUSH, "a flush names sector 8").with_hint("set it to 0");
/// assert_eq!(
///     violation.to_string(),
///     "a flush names sector 8  [blk.flush, virtio 1.4 §5.2.6.1]\n  set it to 0",
/// );
/// ```
pub struct Violation(Box<Report<dyn Template>>);

/// A message and an optional hint.
type Text = (String, Option<String>);

struct Report<T: ?Sized> {
    context: Context,
    /// The output of `template`, once it has been read.
    text: OnceLock<Text>,
    template: T,
}

#[derive(Clone)]
struct Context {
    rule: &'static Rule,
    queue: Option<QueueIndex>,
    descriptor: Option<u16>,
    /// It replaces the template's hint.
    hint: Option<String>,
    is_fatal: bool,
    follows_fault: bool,
    drawing: Option<String>,
    history: Option<String>,
}

/// Values, and the function that formats them.
trait Template: Any + Send + Sync + UnwindSafe + RefUnwindSafe {
    fn format_text(&self) -> Text;

    /// Whether `other` has the same function and equal values.
    fn is_equal(&self, other: &dyn Any) -> bool;

    fn clone_with_context(&self, context: Context) -> Violation;
}

impl<V, F> Template for (V, F)
where
    V: Clone + PartialEq + Send + Sync + UnwindSafe + RefUnwindSafe + 'static,
    F: Fn(&V) -> Text + Copy + Send + Sync + UnwindSafe + RefUnwindSafe + 'static,
{
    fn format_text(&self) -> Text {
        self.1(&self.0)
    }

    fn is_equal(&self, other: &dyn Any) -> bool {
        other.downcast_ref::<Self>().is_some_and(|other| self.0 == other.0)
    }

    fn clone_with_context(&self, context: Context) -> Violation {
        Violation(Box::new(Report { context, text: OnceLock::new(), template: self.clone() }))
    }
}

/// Builds a [deferred](Violation::deferred) violation from a message, an optional hint, and the
/// values that they name: `violation!(rule, "{len} exceeds {max}", "hint", len, max = self.max)`.
macro_rules! violation {
    (@or $value:expr $(, $_default:expr)?) => { $value };
    ($rule:expr, $message:literal $(, $hint:literal)? $(, $name:ident $(= $value:expr)?)* $(,)?) => {
        $crate::rules::Violation::deferred(
            $rule,
            ($($crate::rules::violation!(@or $($value,)? $name),)*),
            |($($name,)*)| (format!($message), $crate::rules::violation!(@or $(Some(format!($hint)),)? None)),
        )
    };
}

pub(crate) use violation;

impl Violation {
    /// Reports that `rule` is broken, as `message` describes.
    #[cold]
    pub fn new(rule: &'static Rule, message: impl Into<String>) -> Self {
        // Not generic, so that equal messages have the same template type.
        fn from_string(rule: &'static Rule, message: String) -> Violation {
            Violation::deferred(rule, message, |message| (message.clone(), None))
        }
        from_string(rule, message.into())
    }

    /// As [`new`](Self::new), for a rule that a driver may break in every request. `format` turns
    /// `values` into the message and an optional hint, and runs only if the text is read. A device
    /// recognizes a repeated violation by its `values`, so a repeat is never formatted.
    ///
    /// ```
    /// use virtq_emu::{Violation, rules};
    ///
    /// let violation = Violation::deferred(rules::BLK_FLUSH, 8_u64, |sector| {
    ///     (format!("a flush names sector {sector}"), Some("set it to 0".into()))
    /// });
    /// assert_eq!(violation.hint(), Some("set it to 0"));
    /// ```
    #[cold]
    pub fn deferred<V, F>(rule: &'static Rule, values: V, format: F) -> Self
    where
        V: Clone + PartialEq + Send + Sync + UnwindSafe + RefUnwindSafe + 'static,
        F: Fn(&V) -> (String, Option<String>)
            + Copy
            + Send
            + Sync
            + UnwindSafe
            + RefUnwindSafe
            + 'static,
    {
        const { assert!(size_of::<F>() == 0, "`format` must capture nothing: pass it in `values`") };
        let context = Context {
            rule,
            queue: None,
            descriptor: None,
            hint: None,
            is_fatal: false,
            follows_fault: false,
            drawing: None,
            history: None,
        };
        Self(Box::new(Report { context, text: OnceLock::new(), template: (values, format) }))
    }

    /// Sets the queue.
    #[cold]
    #[must_use]
    pub fn in_queue(mut self, queue: QueueIndex) -> Self {
        self.0.context.queue = Some(queue);
        self
    }

    /// Sets the descriptor index.
    #[cold]
    #[must_use]
    pub fn at_descriptor(mut self, descriptor: u16) -> Self {
        self.0.context.descriptor = Some(descriptor);
        self
    }

    /// Sets the likely cause, or the remedy.
    #[cold]
    #[must_use]
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.context.hint = Some(hint.into());
        self
    }

    /// Marks it as the violation that stopped the device.
    pub(crate) fn fatal(mut self) -> Self {
        self.0.context.is_fatal = true;
        self
    }

    pub(super) fn after_fault(mut self) -> Self {
        self.0.context.follows_fault = true;
        self
    }

    pub(crate) fn with_drawing(mut self, drawing: String) -> Self {
        self.0.context.drawing = Some(drawing);
        self
    }

    pub(crate) fn with_history(mut self, history: Option<String>) -> Self {
        self.0.context.history = history;
        self
    }

    /// The rule that was broken.
    pub fn rule(&self) -> &'static Rule {
        self.0.context.rule
    }

    /// The queue that it occurred in.
    pub fn queue(&self) -> Option<QueueIndex> {
        self.0.context.queue
    }

    /// The index of the invalid descriptor, in the ring or in its indirect table.
    pub fn descriptor(&self) -> Option<u16> {
        self.0.context.descriptor
    }

    /// The likely cause, or the remedy.
    pub fn hint(&self) -> Option<&str> {
        self.0.context.hint.as_deref().or_else(|| self.text().1.as_deref())
    }

    /// Whether the device stopped because of it, and set `NEEDS_RESET`. Otherwise the device
    /// continued to serve the driver, as real devices do.
    pub fn is_fatal(&self) -> bool {
        self.0.context.is_fatal
    }

    /// Whether the device had injected a [fault](crate::faults::Fault) since its last reset. The
    /// violation may then be a consequence of that fault, and not a defect of the driver.
    pub fn follows_fault(&self) -> bool {
        self.0.context.follows_fault
    }

    /// The ring, as it was [drawn](crate::queue::draw) when the device found the violation.
    pub fn drawing(&self) -> Option<&str> {
        self.0.context.drawing.as_deref()
    }

    /// The queue's last requests, kicks and interrupts when the device found the violation, one a line.
    /// An [unwatched](crate::Model::unwatched) device keeps none.
    pub fn history(&self) -> Option<&str> {
        self.0.context.history.as_deref()
    }

    /// Whether `other` has the same rule, queue and values. It formats neither.
    pub(super) fn is_duplicate(&self, other: &Self) -> bool {
        (self.rule(), self.queue()) == (other.rule(), other.queue())
            && self.0.template.is_equal(&other.0.template)
    }

    fn text(&self) -> &Text {
        self.0.text.get_or_init(|| self.0.template.format_text())
    }
}

impl Clone for Violation {
    fn clone(&self) -> Self {
        self.0.template.clone_with_context(self.0.context.clone())
    }
}

impl PartialEq for Violation {
    fn eq(&self, other: &Self) -> bool {
        let [left, right] = [self, other].map(|violation| {
            let Context { rule, queue, descriptor, is_fatal, drawing, .. } = &violation.0.context;
            (rule, queue, descriptor, is_fatal, drawing, &violation.text().0, violation.hint())
        });
        left == right
    }
}

impl Eq for Violation {}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(queue) = self.queue() {
            write!(f, "queue {queue}: ")?;
        }
        let (message, Rule { id, section, .. }) = (&self.text().0, self.rule());
        match *section {
            "" => write!(f, "{message}  [{id}]")?,
            _ => write!(f, "{message}  [{id}, virtio 1.4 §{section}]")?,
        }
        self.hint()
            .iter()
            .flat_map(|hint| hint.lines())
            .try_for_each(|line| write!(f, "\n  {line}"))?;
        if self.follows_fault() {
            f.write_str("\n  this follows an injected fault, so the driver may not be the cause")?;
        }
        Ok(())
    }
}

/// The same as `Display`, so that a test that unwraps one prints the explanation.
impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Violation {}
