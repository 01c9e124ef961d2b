"""For each kind of fault, a regex that any true wording of its cause matches, and no false cause does."""


def _about(subject: str, but: str) -> str:
    return rf"^(?!.*({but})).*({subject})"


ROPE_LAYOUT = _about("rope|rotary|interleav", but="base|theta|offset|cache|missing|left out")
ROPE_BASE = r"(rope|rotary).*(base|theta|frequenc)|(base|theta).*(rope|rotary)"
ROPE_MISSING = r"(rope|rotary).*(missing|left out)|(missing|no) (rope|rotary)"
MASK = r"^(another|different|wrong)? ?(attention )?mask$|attention mask"
CAUSAL = rf"causal|future|look.?ahead|{MASK}"
WINDOW = rf"sliding|window|band|local attention|{MASK}"
PADDING_MASK = rf"padding.*(leak|mask)|mask.*(padding|missing|left out|ignored)|{MASK}"
RELATIVE_SHIFT = r"rel(ative)?.?(shift|position)"
CACHE_POSITION = r"(cache|past).*(position|offset)|position.*(cache|offset|past|shift)|(rope|rotary).*(position|offset)"
ATTENTION_SCALE = r"(attention|score|softmax|logit).*(scal|temperature|factor)|scal.*(attention|score)"
GLU = _about("glu|halves|gate order", but="activation")
NORM_ORDER = r"norm.*(order|first|before|after|place)|(pre|post).?norm|order.*norm"
PADDING_KIND = _about("pad", but="side|leak|left|right|causal|amount")
PADDING_SIDE = _about("pad|shift in time|causal|delay", but="kind|mode|leak|reflect|mask")
TRIM = r"trim|crop|shift in time|delay|side|slice"
DILATION = r"dilat"
STRIDE = r"stride"
LOG_BASE = r"log.*base|base.*log|natural log|decibel|constant scale"
LOG_FLOOR = _about("floor|clamp|clip|epsilon|guard", but="norm")
GRU_RESET = r"reset"
LEFT_OUT = _about("left out|missing|skipped|omitted|dropped|lost|not (run|called)", but="output|bias|residual|state")
OUTPUT_LEFT_OUT = r"output.*(left out|missing|dropped)|(missing|dropped|lost) output"
STALE = r"stale|(state|cache).*(not updated|unchanged|passed through)"
IGNORED = r"(state|cache|input).*(ignored|dropped|unused|reset|zero)|(ignored|dropped|unused).*(state|cache)"
OVERFLOW = r"overflow|float16.*(range|mask)|mask.*float16"
AXIS = r"axis|axes|\bdim"
POWER = r"power|magnitude|exponent|squar"
SQUARE_ROOT = r"sqrt|square root|variance|power|exponent"
WINDOW_KIND = _about("window|hann|hamming|periodic", but="sliding")
CENTRE = _about("cent(er|re)|framing|shift in time|pad", but="kind|mode|leak")  # centring is padding
INTERPOLATION = r"interpolat|resiz|upsampl|nearest|corner"
SWAPPED = r"swap|exchang|order|revers"
ACTIVATION = r"activation"
RESIDUAL = r"residual|skip connection"
HEADS = r"head.*(layout|order|merg|split|transpos)|reshape|transpose(?!d weight)|layout"
EMPHASIS = r"emphasis"
