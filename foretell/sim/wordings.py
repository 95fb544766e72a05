"""Many ways to ask for each task, to train a policy that reads language.

A wording is drawn from a grammar. `{name}` stands for one of that rule's alternatives, which `|` separates.
"""

import random
import re

from foretell.sim.tasks import TASKS

_COMMON = {
    "wording": "{request}|{request}|{opening} {request}|{opening} {request}|{request} {ending}"
    "|{opening} {request} {ending}|{statement}|{statement} {ending}|{remark} {request}|{request} {remark}",
    "request": "{verb} {it}|{verb} {it}|{verb} {it}|{own}|{own}|{own}|{own}|{move} {it} {done}"
    "|{approach} and {verb} it|{move} {it} {until} {done}|{verb} {noun}",
    "statement": "{want} {it} {done}|{it} {must} be {done}|{want} you to {request}|{start} {doing} {it}"
    "|{noun} {done}|make sure {it} is {done}|{leave} {it} {done}|{it} needs {doing}|{reason}|{reason}"
    "|{it} is {undone} {verb} it|{never} leave {it} {undone}|{verb} it|{verb}",
    "it": "the {noun}|the {noun}|the {noun}|that {noun}|this {noun}|my {noun}|a {noun}|the {kind} {noun}"
    "|the {noun} {place}",
    "kind": "small|big|top|nearest|left|right|sliding|wooden|metal|white|front|old|office|bathroom|bedroom",
    "place": "on the table|in front of you|over there|by the wall|next to you|on the left|in the picture",
    "move": "move|get|push|pull|slide|make|set|bring|swing|ease|nudge|force|drag|work|turn",
    "approach": "go to {it}|find {it}|reach for {it}|grab {it}|take {it} by the handle|look at {it}",
    "until": "until it is|till it s|so that it is|so it s|all the way|completely",
    "want": "i want|i need|i d like|we need|i would like|we want|i d prefer",
    "must": "should|must|has to|needs to|is to|is supposed to",
    "start": "start|try|keep|finish|how about|begin|would you consider|thanks for|your job is|help me with",
    "leave": "leave|have|keep|i like|let s have|can i have",
    "never": "don t|do not|never",
    "opening": "please|please|can you|could you|would you|will you|could you please|would you kindly|robot"
    "|hey robot|now|next|first|then|just|go and|go ahead and|try to|time to|let s|you should|you need to"
    "|your task is to|the goal is to|help me|kindly|gently|carefully|slowly|quickly|ok|hi there|be sure to"
    "|use your arm to|use the gripper to|don t forget to|when you are ready|if you can|do me a favor and",
    "ending": "please|now|for me|for us|right now|right away|at once|thanks|thank you|again|all the way"
    "|completely|a bit|gently|slowly|carefully|quickly|if you can|will you|with your gripper|with the arm"
    "|by its handle|as far as it goes|when you get a chance|as soon as possible|and then wait|in one go",
    "remark": "i am busy|my arms are full|good morning|one more thing|here is your next job"
    "|sorry to bother you"
    "|we are in a hurry|it is late|i am on the phone|that was great|nobody else is here|this is a test",
}
_VERBS = {
    "open": {
        "verb": "open|open|open|open|open up|reopen|unlock|unlatch|unseal|crack open|pop open|pry open",
        "doing": "opening|opening|opening up",
        "done": "open|open|open|opened|wide open|opened up",
        "undone": "closed|shut",
    },
    "close": {
        "verb": "close|close|close|shut|shut|shut|close up|seal|lock|secure|latch|slam",
        "doing": "closing|closing|shutting",
        "done": "closed|closed|shut|shut|shut tight|sealed|close",
        "undone": "open",
    },
}
_NOUNS = {
    "drawer": "drawer|drawer|drawer|drawer|drawers|cabinet|cabinet drawer|desk drawer|dresser|box|tray",
    "window": "window|window|window|window|windows|pane|window pane|glass|sash|panel|shutter",
    "faucet": "faucet|faucet|faucet|tap|tap|tap|water|valve|spigot|water tap|sink",
}
_TASKS = {
    "drawer-open": {
        "own": "{pull} {it} out|{pull} out {it}|{pull} {it}|{pull} {it} open|{pull} open {it}|{out} {it} out"
        "|{out} out {it}|{pull} {it} {toward}|{out} {it} {toward}|{pull} on the handle|extend {it}"
        "|extract {it}",
        "pull": "pull|pull|pull|draw|tug|yank|drag|haul",
        "out": "slide|slide|bring|move|take|get|roll|ease",
        "toward": "towards you|toward yourself|outward|outwards|closer|forward",
        "reason": "show me what is inside {it}|let me look inside {it}|i need something from {it}"
        "|reveal what is in {it}|give me access to {it}|{it} {must} be pulled out|{start} pulling {it} out",
    },
    "drawer-close": {
        "own": "{push} {it} in|{push} in {it}|{push} {it}|{push} {it} {done}|{push} {it} back|{in} {it} in"
        "|{in} {it} back in|{in} {it} back|{push} {it} {away}|{in} {it} {away}|{push} on the handle"
        "|retract {it}",
        "push": "push|push|push|shove|press|nudge|bump|tuck",
        "in": "slide|slide|put|move|return|get|roll|ease",
        "away": "away|away from you|inward|inwards|into the cabinet|back into place",
        "reason": "hide what is inside {it}|i am done with {it}|{it} is sticking out|{it} is in my way"
        "|tidy {it} away|{it} {must} be pushed in|{start} pushing {it} in",
    },
    "window-open": {
        "own": "{slide} {it} open|{slide} {it} open|{slide} open {it}|crack {it}|widen {it}|raise {it}"
        "|{slide} {it} aside|let {air} in|let in {air}|air the room|{verb} {it} to let {air} in",
        "slide": "slide|slide|slide|push|pull|throw|shove|roll|draw|fling",
        "air": "some air|some fresh air|the air|fresh air|the wind",
        "reason": "it is {hot} in here|{want} {air}|the room is {hot}",
        "hot": "hot|too hot|stuffy|so warm|smoky",
    },
    "window-close": {
        "own": "{slide} {it} {done}|{slide} {it} {done}|{slide} shut {it}|lower {it}|block {it}|cover {it}"
        "|keep {cold} out|keep out {cold}|stop {cold}|{verb} {it} to keep {cold} out",
        "slide": "slide|slide|slide|push|pull|throw|shove|roll|draw|fling",
        "cold": "the cold|the rain|the draft|the noise|the wind",
        "reason": "it is {chilly} in here|{cold} is coming in|the room is {chilly}",
        "chilly": "cold|too cold|chilly|freezing|drafty|noisy",
    },
    "faucet-open": {
        "own": "{turn} on {it}|{turn} on {it}|{turn} {it} on|{turn} {it} on|{twist} {it} open"
        "|{twist} {it} {way}"
        "|run {it}|start {it}|{start_water}|{start_water}|loosen {it}|activate {it}|turn up {it}",
        "turn": "turn|turn|turn|turn|switch|put|twist|flip|crank",
        "twist": "turn|twist|rotate|spin|crank",
        "way": "counterclockwise|counter clockwise|anticlockwise|to the on position|to the open position",
        "start_water": "let the water {flow}|make the water {flow}|get the water {flowing}|start the flow"
        "|release the water|give me some water",
        "flow": "flow|run|come out",
        "flowing": "flowing|running|going",
        "reason": "{want} some water|i am thirsty|{want} {it} on|{it} {must} be on|{it} {must} be {flowing}"
        "|{start} turning on {it}|{start} turning {it} on|{noun} on",
    },
    "faucet-close": {
        "own": "{turn} off {it}|{turn} off {it}|{turn} {it} off|{turn} {it} off|{twist} {it} {done}"
        "|{twist} {it} {way}|stop {it}|{stop_water}|{stop_water}|tighten {it}|deactivate {it}|turn down {it}",
        "turn": "turn|turn|turn|turn|switch|shut|shut|cut|twist|flip|crank",
        "twist": "turn|twist|rotate|spin|crank",
        "way": "clockwise|clockwise|to the off position|to the closed position",
        "stop_water": "{stop} the water|{stop} the flow|stop the water from {flowing}|stop {it} {flowing}"
        "|make the water stop|stop wasting water",
        "stop": "stop|stop|cut|halt|kill|end",
        "flowing": "flowing|running|dripping|leaking",
        "reason": "that is enough water|no more water|{want} {it} off|{it} {must} be off|{it} is dripping"
        "|{start} turning off {it}|{start} turning {it} off|{noun} off",
    },
}
_GRAMMARS = {
    instruction: _COMMON | _VERBS[task.split("-")[1]] | {"noun": _NOUNS[task.split("-")[0]]} | _TASKS[task]
    for task, instruction in TASKS.items()
}


def reword(instruction: str, rng: random.Random) -> str:
    """A wording of one of the tasks' own instructions, in lower case and with no punctuation."""
    rules = _GRAMMARS[instruction]

    def expand(name: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: expand(match[1]), rng.choice(rules[name].split("|")))

    return expand("wording")
