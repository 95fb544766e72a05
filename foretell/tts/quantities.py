"""The names of units and currencies in any language, from the Unicode CLDR by way of Babel."""

import re
from decimal import Decimal

from babel import localedata
from babel.numbers import get_currency_name, get_decimal_symbol
from babel.units import format_unit

CURRENCIES = {"$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR"}
_UNITS = dict(
    pair.split("=")
    for pair in """
    ns=nanosecond μs=microsecond ms=millisecond s=second sec=second secs=second min=minute mins=minute h=hour
    hr=hour hrs=hour yr=year yrs=year nm=nanometer mm=millimeter cm=centimeter m=meter km=kilometer ft=foot
    yd=yard mi=mile m^2=square-meter km^2=square-kilometer ft^2=square-foot m^3=cubic-meter mg=milligram
    g=gram kg=kilogram oz=ounce lb=pound lbs=pound ml=milliliter mL=milliliter L=liter tsp=teaspoon
    tbsp=tablespoon km/h=kilometer-per-hour kph=kilometer-per-hour mph=mile-per-hour m/s=meter-per-second
    kB=kilobyte KB=kilobyte MB=megabyte GB=gigabyte TB=terabyte Hz=hertz kHz=kilohertz MHz=megahertz
    GHz=gigahertz V=volt W=watt kW=kilowatt MW=megawatt kWh=kilowatt-hour kcal=kilocalorie °C=celsius
    °F=fahrenheit
    """.split()  # noqa: SIM905
)
_AMOUNT = r"\d{1,12}(?:[.,]\d{1,12}){0,4}"
_QUANTITY = re.compile(
    rf"(?<![\w.,])({_AMOUNT})([ -]?)({'|'.join(map(re.escape, sorted(_UNITS, key=len, reverse=True)))})"
    r"(?![\w'^]|-\w+(?<!old)\b)(?:\.(?= [a-z]))?"
)
_PRICE = re.compile(rf"([{''.join(CURRENCIES)}]) ?({_AMOUNT})")


def name_units(text: str, language: str) -> str:
    """Turn "16 min" into "16 minutes", and put a currency after its amount. The digits stay as written."""
    if not localedata.exists(language):
        return text

    def count(amount: str) -> Decimal:
        whole, _, fraction = amount.partition(get_decimal_symbol(language))
        return Decimal(".".join(re.sub(r"\D", "", part) for part in (whole, fraction)))

    def quantity(match: re.Match[str]) -> str:
        amount, separator, symbol = match.groups()
        value = 1 if separator == "-" else count(amount)  # "a 5-min walk" is singular
        return re.sub(r"\d+", amount, format_unit(value, _UNITS[symbol], "long", "0", language), count=1)

    def price(match: re.Match[str]) -> str:
        return f"{match[2]} {get_currency_name(CURRENCIES[match[1]], count(match[2]), language)}"

    return _PRICE.sub(price, _QUANTITY.sub(quantity, text))
