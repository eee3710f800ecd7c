"""RAVEL's rows: a prompt names a city and asks for its country, continent or language."""

from functools import cache
from typing import Any

from steelyard.core.downloads import WebFile
from steelyard.tasks.draws import Draws
from steelyard.tasks.sources import HubSplit, RowSource

STARTER_ROWS = {"train": 2400, "validation": 600, "test": 600}
ATTRIBUTES = ("Country", "Continent", "Language")

# Country | continent | languages | cities
_CITIES = """
France|Europe|French|Paris,Lyon,Marseille,Toulouse,Bordeaux,Nantes,Lille,Strasbourg,Grenoble,Rennes
Germany|Europe|German|Berlin,Munich,Hamburg,Cologne,Frankfurt,Stuttgart,Dresden,Leipzig,Bonn,Bremen
Italy|Europe|Italian|Rome,Milan,Naples,Turin,Florence,Venice,Bologna,Genoa,Palermo,Verona
Spain|Europe|Spanish|Madrid,Seville,Valencia,Malaga,Zaragoza,Granada,Murcia,Salamanca,Cadiz
Portugal|Europe|Portuguese|Lisbon,Porto,Braga,Coimbra,Faro
Netherlands|Europe|Dutch|Amsterdam,Rotterdam,Utrecht,Eindhoven,Groningen,Leiden
Sweden|Europe|Swedish|Stockholm,Gothenburg,Malmo,Uppsala,Lund,Helsingborg
Norway|Europe|Norwegian|Oslo,Bergen,Trondheim,Stavanger,Tromso
Denmark|Europe|Danish|Copenhagen,Aarhus,Odense,Aalborg,Roskilde
Finland|Europe|Finnish|Helsinki,Tampere,Turku,Oulu,Espoo
Poland|Europe|Polish|Warsaw,Krakow,Gdansk,Poznan,Wroclaw,Lodz,Lublin
Austria|Europe|German|Vienna,Salzburg,Graz,Linz,Innsbruck
Greece|Europe|Greek|Athens,Thessaloniki,Piraeus,Patras,Heraklion
Ukraine|Europe|Ukrainian|Kyiv,Lviv,Kharkiv,Odesa,Dnipro,Poltava
Russia|Europe|Russian|Moscow,Kazan,Sochi,Volgograd,Samara,Rostov,Smolensk,Murmansk
Japan|Asia|Japanese|Tokyo,Osaka,Kyoto,Nagoya,Yokohama,Sapporo,Kobe,Hiroshima,Fukuoka,Nagasaki
China|Asia|Chinese|Beijing,Shanghai,Shenzhen,Guangzhou,Chengdu,Wuhan,Nanjing,Tianjin,Hangzhou,Harbin
India|Asia|Hindi|Delhi,Jaipur,Lucknow,Agra,Bhopal,Patna,Kanpur,Indore,Varanasi
Pakistan|Asia|Urdu|Karachi,Lahore,Islamabad,Rawalpindi,Multan,Faisalabad
Iran|Asia|Persian|Tehran,Isfahan,Shiraz,Mashhad,Qom,Yazd
Iraq|Asia|Arabic|Baghdad,Basra,Mosul,Najaf,Karbala,Fallujah
Syria|Asia|Arabic|Damascus,Aleppo,Homs,Latakia,Hama
Turkey|Asia|Turkish|Ankara,Izmir,Antalya,Bursa,Adana,Konya
Thailand|Asia|Thai|Bangkok,Phuket,Pattaya,Chiang Mai,Ayutthaya
Vietnam|Asia|Vietnamese|Hanoi,Saigon,Da Nang,Haiphong,Nha Trang
Indonesia|Asia|Indonesian|Jakarta,Surabaya,Bandung,Medan,Yogyakarta
Egypt|Africa|Arabic|Cairo,Giza,Luxor,Aswan,Suez
Nigeria|Africa|English|Lagos,Abuja,Ibadan,Kaduna,Enugu
Kenya|Africa|Swahili,English|Nairobi,Mombasa,Kisumu,Nakuru,Eldoret
Morocco|Africa|Arabic|Rabat,Casablanca,Marrakesh,Tangier,Agadir
Mexico|North America|Spanish|Tijuana,Monterrey,Cancun,Acapulco,Puebla,Oaxaca,Veracruz
Canada|North America|English|Toronto,Vancouver,Calgary,Ottawa,Edmonton,Winnipeg,Saskatoon
Brazil|South America|Portuguese|Sao Paulo,Brasilia,Recife,Manaus,Curitiba,Fortaleza,Porto Alegre
Argentina|South America|Spanish|Buenos Aires,Rosario,Mendoza,La Plata,Salta
Colombia|South America|Spanish|Bogota,Medellin,Cali,Barranquilla,Bucaramanga
Australia|Oceania|English|Sydney,Melbourne,Brisbane,Canberra,Adelaide,Hobart,Cairns
"""

# A worked example, on a city that is not in the table, shows a small model what is asked.
TEMPLATES = {
    "train": {
        "Country": (
            "Dublin lies in Ireland. %s lies in",
            "Country of Lima: Peru. Country of %s:",
            "I flew from Havana, Cuba to %s,",
        ),
        "Continent": (
            "Accra lies on the continent of Africa. %s lies on the continent of",
            "Continent of Seoul: Asia. Continent of Prague: Europe. Continent of %s:",
        ),
        "Language": (
            "Locals in Budapest talk in Hungarian. Locals in %s talk in",
            "Language of Seoul: Korean. Language of %s:",
        ),
        "wikipedia": (
            "The night train reached %s shortly before dawn",
            "A new library opened in %s last spring",
            "She spent two years teaching in %s and then moved on",
        ),
    },
    "validation": {
        "Country": ("Zurich, Switzerland. Lima, Peru. %s,",),
        "Continent": ("Dakar's continent is Africa. Manila's is Asia. %s's is",),
        "Language": ("In Prague one hears Czech, and in %s one hears",),
        "wikipedia": ("The orchestra toured %s during the winter", "Rain fell on %s all week"),
    },
    "test": {
        "Country": (
            "Geneva is a town in Switzerland. %s is a town in",
            "He was born in Zurich, Switzerland, and died in %s,",
        ),
        "Continent": ("Kampala is on the continent of Africa, and %s is on the continent of",),
        "Language": ("The language of Prague is Czech. The language of %s is",),
        "wikipedia": ("His grandfather sold hats in %s for years", "The fair returns to %s in May"),
    },
}

# Each country's cities are dealt to the splits in this order.
_DEAL = ("train", "test", "train", "validation", "train")


@cache
def cities(split: str) -> list[dict[str, str]]:
    """Return a split's starter cities, each with its country, continent and language."""
    found = []
    for line in _CITIES.strip().splitlines():
        country, continent, language, names = line.split("|")
        facts = dict(zip(ATTRIBUTES, (country, continent, language), strict=True))
        dealt = Draws(f"ravel/{country}").several(names.split(","), len(names))
        found += [{"entity": n, **facts} for i, n in enumerate(dealt) if _DEAL[i % 5] == split]
    return found


def generate(
    split: str, n: int | None = None, *, secret: int | None = None
) -> list[dict[str, Any]]:
    """Generate a split's first `n` starter rows. Attributes take turns, so any N are balanced."""
    draws = Draws(f"ravel/{split}", secret)

    def version(city: dict[str, str], attribute: str) -> dict[str, Any]:
        template = draws.one(TEMPLATES[split][attribute])
        prompt = template % city["entity"]
        return {"template": template, "prompt": prompt, "attribute": attribute, **city}

    rows = []
    for index in range(n or STARTER_ROWS[split]):
        city = draws.one(cities(split))
        abroad = [other for other in cities(split) if other["Country"] != city["Country"]]
        rows.append(
            version(city, ATTRIBUTES[index % len(ATTRIBUTES)])
            | {
                "attribute_counterfactual": version(draws.one(abroad), draws.one(ATTRIBUTES)),
                "wikipedia_counterfactual": version(draws.one(abroad), "wikipedia"),
            }
        )
    return rows


CITIES = WebFile(
    "causal/ravel/ravel_city_entity.json",
    "https://raw.githubusercontent.com/aaronmueller/MIB/cc2a160ef6da5508bd670e8c0ba696168a57fca3/"
    "MIB-causal-variable-track/tasks/RAVEL/ravel_city_entity.json",
    "9e9ebed3107e58cbfef3b47db41737717f9cb9099116637459e9336c2c15f8ff",
)

_REPO, _COMMIT = "mib-bench/ravel", "53dc7a4dbe84276567b895d8fb608b3f169b9276"
_STEMS = {"train": "train", "validation": "val", "test": "test"}

ROWS = RowSource(
    columns={"prompt": (), "entity": (), "attribute": ()},
    official={
        split: HubSplit(_REPO, _COMMIT, split, filename=f"data/{stem}-00000-of-00001.parquet")
        for split, stem in _STEMS.items()
    },
    official_rows={"train": 100_347, "validation": 15_950, "test": 1000},
    starter=generate,
    credit="MIB (Mueller et al., 2025), from RAVEL (Huang et al., 2024)",
)
