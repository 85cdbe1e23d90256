"""Short completions that even a small language model knows: places, words, sums and code. All are model-written."""

from dataclasses import dataclass

from manyheads.data.probes.needles import Purpose

_SHARE_FOR_VALIDATION = 4  # one fact in this many is kept out of the report, for choosing an edit by

# Each wording has its cases, as "subject=answer". The answer follows the wording after a space.
_PLACES = {
    "{}'s capital is the city of": """Hungary=Budapest; Belgium=Brussels; Finland=Helsinki; Denmark=Copenhagen;
        Kenya=Nairobi; Canada=Ottawa; Turkey=Ankara; Croatia=Zagreb; Scotland=Edinburgh; Syria=Damascus;
        Lebanon=Beirut; Afghanistan=Kabul; Indonesia=Jakarta; Chile=Santiago; South Korea=Seoul; Serbia=Belgrade;
        Venezuela=Caracas; Pakistan=Islamabad; Nepal=Kathmandu; Romania=Bucharest; Iceland=Reykjavik;
        Bangladesh=Dhaka; Taiwan=Taipei; Libya=Tripoli""",
    "She was born in {},": """Munich=Germany; Naples=Italy; Osaka=Japan; Barcelona=Spain; Lyon=France;
        Mumbai=India; Shanghai=China; Lagos=Nigeria; Sydney=Australia; Zurich=Switzerland; Istanbul=Turkey;
        Karachi=Pakistan; Krakow=Poland; Gothenburg=Sweden; Glasgow=Scotland; Antwerp=Belgium; Sao Paulo=Brazil;
        Houston=Texas; Chicago=Illinois; Seattle=Washington; Miami=Florida; Boston=Massachusetts; Denver=Colorado;
        Atlanta=Georgia; Detroit=Michigan; Phoenix=Arizona; Cleveland=Ohio; Nashville=Tennessee;
        Las Vegas=Nevada; Honolulu=Hawaii""",
    "The main language of {} is": """Brazil=Portuguese; Mexico=Spanish; Austria=German; Hungary=Hungarian;
        Finland=Finnish; Turkey=Turkish; Korea=Korean; Denmark=Danish; Argentina=Spanish; Jordan=Arabic;
        the Netherlands=Dutch; Australia=English; Israel=Hebrew; Vietnam=Vietnamese""",
}
_WORDS = {
    "Opposites: up and down, {} and": """hot=cold; big=small; fast=slow; light=dark; good=bad; rich=poor; wet=dry;
        high=low; long=short; strong=weak; young=old; left=right; day=night; open=closed; hard=soft; thick=thin;
        true=false; black=white; north=south; east=west; before=after; inside=outside; male=female; push=pull;
        buy=sell; win=lose; love=hate; war=peace; top=bottom; front=back""",
    "One {} and two": """mouse=mice; child=children; foot=feet; tooth=teeth; man=men; woman=women; knife=knives;
        leaf=leaves; wolf=wolves; goose=geese; city=cities; box=boxes; wife=wives; baby=babies""",
    "The past tense of {} is": """go=went; eat=ate; see=saw; write=wrote; run=ran; drink=drank; sing=sang;
        swim=swam; sleep=slept; speak=spoke; drive=drove; teach=taught; buy=bought; think=thought; fly=flew;
        give=gave""",
    "{}": """Monday, Tuesday,=Wednesday; Thursday, Friday,=Saturday; January, February,=March; April, May,=June;
        July, August,=September; September, October,=November; spring, summer, autumn and=winter;
        first, second,=third; Mercury, Venus,=Earth; Jupiter, Saturn,=Uranus; breakfast, lunch and=dinner;
        solid, liquid and=gas; past, present and=future; gold, silver and=bronze; Add salt and=pepper;
        Ladies and=gentlemen; Eat with a knife and=fork; There was thunder and=lightning; Rock, paper,=scissors;
        the law of supply and=demand; by trial and=error; Weigh the pros and=cons; Shakespeare's Romeo and=Juliet;
        the physicist Albert=Einstein; Sir Isaac=Newton; Leonardo da=Vinci; Ludwig van=Beethoven;
        President Abraham=Lincoln; the detective Sherlock=Holmes; Wolfgang Amadeus=Mozart;
        Water is made of hydrogen and=oxygen; Plants absorb carbon=dioxide; The Earth orbits the=Sun;
        Honey is made by=bees; The heart pumps=blood;
        a loaf of=bread; a flock of=birds; a herd of=cattle; a deck of=cards;
        a bouquet of=flowers; the Statue of=Liberty; the Great Wall of=China; the Eiffel=Tower; the Pacific=Ocean;
        the Milky=Way; the Industrial=Revolution; the Declaration of=Independence; the periodic=table;
        the speed of=light; Vincent van=Gogh; Martin Luther=King; Mahatma=Gandhi; Winston=Churchill;
        Nelson=Mandela; Christopher=Columbus; Napoleon=Bonaparte; Julius=Caesar; Sigmund=Freud; Pablo=Picasso;
        Alice in=Wonderland; Adam and=Eve; brothers and=sisters; husband and=wife; back and=forth;
        sooner or=later; kings and=queens; cause and=effect; flora and=fauna; reptiles and=amphibians;
        addition, subtraction, multiplication and=division; hours, minutes and=seconds; red, green and=blue;
        protons, neutrons and=electrons""",
}
_CODE = {
    "{}": """import numpy as=np; import pandas as=pd; import matplotlib.pyplot as=plt; import tensorflow as=tf;
        import seaborn as=sns; import torch.nn as=nn; import networkx as=nx; import tkinter as=tk;
        from pathlib import=Path; from bs4 import=BeautifulSoup; from flask import=Flask; from PIL import=Image;
        from tqdm import=tqdm; from pprint import=pprint; from copy import=deepcopy; from datetime import=datetime;
        from matplotlib import=pyplot; from django.db import=models; for i in=range; for key, value=in;
        with open(path)=as; except ValueError=as; if value is not=None; public static=void; public static void=main;
        SELECT *=FROM; SELECT name FROM users ORDER=BY; INSERT=INTO; id INTEGER PRIMARY=KEY; LEFT OUTER=JOIN;
        using namespace=std; <!DOCTYPE=html; sudo apt-get=install; git push origin=master; int main(int=argc;
        int main(int argc,=char; import React=from; #!/usr/bin/env=python; CREATE TABLE IF NOT=EXISTS;
        from __future__=import""",
}


@dataclass(frozen=True)
class Fact:
    prompt: str
    answer: str  # with any space before it


def facts(purpose: Purpose) -> list[Fact]:
    """The report's facts serve no other purpose."""
    every = [*_listed(_PLACES), *_listed(_WORDS), *_sums(), *_listed(_CODE)]
    if purpose != "scoring":
        return every[::_SHARE_FOR_VALIDATION]
    return [fact for index, fact in enumerate(every) if index % _SHARE_FOR_VALIDATION]


def _listed(wordings: dict[str, str]) -> list[Fact]:
    listed = []
    for wording, cases in wordings.items():
        for case in cases.split(";"):
            subject, answer = case.strip().split("=")
            listed.append(Fact(wording.format(subject), f" {answer}"))
    return listed


def _sums() -> list[Fact]:
    # A small model takes a bare sum for an exercise to leave open, so a solved one comes first.
    sums = [Fact(f"1+1=2, {a}+{b}=", str(a + b)) for a in range(2, 8) for b in range(2, a + 1)]
    products = [Fact(f"1*1=1, {a}*{b}=", str(a * b)) for a in range(2, 6) for b in range(2, a + 1)]
    counting = [Fact(f"{step}, {2 * step}, {3 * step},", f" {4 * step}") for step in (1, 2, 3, 5, 10, 100)]
    return [*sums, *products, *counting]
