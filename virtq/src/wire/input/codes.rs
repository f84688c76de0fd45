//! Event types and codes. The standard leaves them to the host, and hosts use those of Linux.

use core::fmt;

macro_rules! codes {
    ($($(#[$doc:meta])* $kind:ident { $($name:ident = $code:literal)+ })+) => {$(
        $(#[$doc])*
        ///
        /// The usual ones have constants, and print by name. The rest are in Linux's
        /// `input-event-codes.h`.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $kind(pub u16);

        impl $kind {
            $(
                #[doc = concat!("Code ", stringify!($code), ".")]
                pub const $name: Self = Self($code);
            )+

            /// The name of its constant, if it has one.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)+
                    _ => None,
                }
            }
        }

        impl From<u16> for $kind {
            fn from(code: u16) -> Self {
                Self(code)
            }
        }

        impl From<$kind> for u16 {
            fn from(code: $kind) -> Self {
                code.0
            }
        }

        impl fmt::Debug for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => f.debug_tuple(stringify!($kind)).field(&self.0).finish(),
                }
            }
        }
    )+};
}

codes! {
    /// The type of an [`Event`](super::Event).
    EventKind {
        EV_SYN=0 EV_KEY=1 EV_REL=2 EV_ABS=3 EV_MSC=4 EV_SW=5 EV_LED=17 EV_SND=18 EV_REP=20 EV_FF=21
        EV_PWR=22 EV_FF_STATUS=23
    }

    /// A key, by its position on a US keyboard whatever is printed on it, or a button.
    Key {
        KEY_ESC=1 KEY_1=2 KEY_2=3 KEY_3=4 KEY_4=5 KEY_5=6 KEY_6=7 KEY_7=8 KEY_8=9 KEY_9=10 KEY_0=11
        KEY_MINUS=12 KEY_EQUAL=13 KEY_BACKSPACE=14 KEY_TAB=15 KEY_Q=16 KEY_W=17 KEY_E=18 KEY_R=19
        KEY_T=20 KEY_Y=21 KEY_U=22 KEY_I=23 KEY_O=24 KEY_P=25 KEY_LEFTBRACE=26 KEY_RIGHTBRACE=27
        KEY_ENTER=28 KEY_LEFTCTRL=29 KEY_A=30 KEY_S=31 KEY_D=32 KEY_F=33 KEY_G=34 KEY_H=35 KEY_J=36
        KEY_K=37 KEY_L=38 KEY_SEMICOLON=39 KEY_APOSTROPHE=40 KEY_GRAVE=41 KEY_LEFTSHIFT=42
        KEY_BACKSLASH=43 KEY_Z=44 KEY_X=45 KEY_C=46 KEY_V=47 KEY_B=48 KEY_N=49 KEY_M=50 KEY_COMMA=51
        KEY_DOT=52 KEY_SLASH=53 KEY_RIGHTSHIFT=54 KEY_KPASTERISK=55 KEY_LEFTALT=56 KEY_SPACE=57
        KEY_CAPSLOCK=58 KEY_F1=59 KEY_F2=60 KEY_F3=61 KEY_F4=62 KEY_F5=63 KEY_F6=64 KEY_F7=65
        KEY_F8=66 KEY_F9=67 KEY_F10=68 KEY_NUMLOCK=69 KEY_SCROLLLOCK=70 KEY_KP7=71 KEY_KP8=72
        KEY_KP9=73 KEY_KPMINUS=74 KEY_KP4=75 KEY_KP5=76 KEY_KP6=77 KEY_KPPLUS=78 KEY_KP1=79
        KEY_KP2=80 KEY_KP3=81 KEY_KP0=82 KEY_KPDOT=83 KEY_ZENKAKUHANKAKU=85 KEY_102ND=86 KEY_F11=87
        KEY_F12=88 KEY_RO=89 KEY_KATAKANA=90 KEY_HIRAGANA=91 KEY_HENKAN=92 KEY_KATAKANAHIRAGANA=93
        KEY_MUHENKAN=94 KEY_KPJPCOMMA=95 KEY_KPENTER=96 KEY_RIGHTCTRL=97 KEY_KPSLASH=98 KEY_SYSRQ=99
        KEY_RIGHTALT=100 KEY_LINEFEED=101 KEY_HOME=102 KEY_UP=103 KEY_PAGEUP=104 KEY_LEFT=105
        KEY_RIGHT=106 KEY_END=107 KEY_DOWN=108 KEY_PAGEDOWN=109 KEY_INSERT=110 KEY_DELETE=111
        KEY_MACRO=112 KEY_MUTE=113 KEY_VOLUMEDOWN=114 KEY_VOLUMEUP=115 KEY_POWER=116 KEY_KPEQUAL=117
        KEY_KPPLUSMINUS=118 KEY_PAUSE=119 KEY_SCALE=120 KEY_KPCOMMA=121 KEY_HANGEUL=122
        KEY_HANJA=123 KEY_YEN=124 KEY_LEFTMETA=125 KEY_RIGHTMETA=126 KEY_COMPOSE=127 BTN_LEFT=272
        BTN_RIGHT=273 BTN_MIDDLE=274 BTN_SIDE=275 BTN_EXTRA=276 BTN_FORWARD=277 BTN_BACK=278
        BTN_TASK=279 BTN_SOUTH=304 BTN_EAST=305 BTN_C=306 BTN_NORTH=307 BTN_WEST=308 BTN_Z=309
        BTN_TL=310 BTN_TR=311 BTN_TL2=312 BTN_TR2=313 BTN_SELECT=314 BTN_START=315 BTN_MODE=316
        BTN_THUMBL=317 BTN_THUMBR=318 BTN_TOOL_PEN=320 BTN_TOOL_RUBBER=321 BTN_TOOL_FINGER=325
        BTN_TOUCH=330 BTN_STYLUS=331 BTN_STYLUS2=332 BTN_GEAR_DOWN=336 BTN_GEAR_UP=337
    }

    /// An axis that reports movements, as those of a mouse do.
    RelativeAxis {
        REL_X=0 REL_Y=1 REL_Z=2 REL_RX=3 REL_RY=4 REL_RZ=5 REL_HWHEEL=6 REL_DIAL=7 REL_WHEEL=8
        REL_MISC=9 REL_WHEEL_HI_RES=11 REL_HWHEEL_HI_RES=12
    }

    /// An axis that reports positions, as those of a tablet do.
    AbsoluteAxis {
        ABS_X=0 ABS_Y=1 ABS_Z=2 ABS_RX=3 ABS_RY=4 ABS_RZ=5 ABS_THROTTLE=6 ABS_RUDDER=7 ABS_WHEEL=8
        ABS_GAS=9 ABS_BRAKE=10 ABS_HAT0X=16 ABS_HAT0Y=17 ABS_HAT1X=18 ABS_HAT1Y=19 ABS_HAT2X=20
        ABS_HAT2Y=21 ABS_HAT3X=22 ABS_HAT3Y=23 ABS_PRESSURE=24 ABS_DISTANCE=25 ABS_TILT_X=26
        ABS_TILT_Y=27 ABS_TOOL_WIDTH=28 ABS_VOLUME=32 ABS_MISC=40 ABS_MT_SLOT=47
        ABS_MT_TOUCH_MAJOR=48 ABS_MT_TOUCH_MINOR=49 ABS_MT_WIDTH_MAJOR=50 ABS_MT_WIDTH_MINOR=51
        ABS_MT_ORIENTATION=52 ABS_MT_POSITION_X=53 ABS_MT_POSITION_Y=54 ABS_MT_TOOL_TYPE=55
        ABS_MT_BLOB_ID=56 ABS_MT_TRACKING_ID=57 ABS_MT_PRESSURE=58 ABS_MT_DISTANCE=59
        ABS_MT_TOOL_X=60 ABS_MT_TOOL_Y=61
    }

    /// An LED.
    Led {
        LED_NUML=0 LED_CAPSL=1 LED_SCROLLL=2 LED_COMPOSE=3 LED_KANA=4 LED_SLEEP=5 LED_SUSPEND=6
        LED_MUTE=7 LED_MISC=8 LED_MAIL=9 LED_CHARGING=10
    }

    /// A hint about how a device is used.
    Property {
        INPUT_PROP_POINTER=0 INPUT_PROP_DIRECT=1 INPUT_PROP_BUTTONPAD=2 INPUT_PROP_SEMI_MT=3
        INPUT_PROP_TOPBUTTONPAD=4 INPUT_PROP_POINTING_STICK=5 INPUT_PROP_ACCELEROMETER=6
    }
}
