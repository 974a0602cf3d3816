# Evaluation text is generated from these templates, which a language model wrote. They share no template, subject list
# or tool with train.yaml, which explains the notation.

shares: {chat: 3, reasoning: 2, coding: 2, tools: 1, languages: 3, documents: 3}

slots:
  theme: [
    tides, the Hanseatic League, how bees communicate, double-entry bookkeeping, lightning, the Byzantine iconoclasm,
    hearing loss, container shipping, the invention of paper, auctions, fungi, Polynesian navigation, colour vision,
    insurance, the Suez Canal, tree rings, sign languages, radar, the Haitian Revolution, allergies, calendars,
    concrete, opera staging, comets, cartography, hibernation, patents, the Khmer Empire, elevators, desalination,
    juries, origami
  ]
  town: [
    Porto, Tbilisi, Accra, Halifax, Busan, Valparaíso, Tallinn, Kochi, Adelaide, Marseille, Oaxaca, Fez, Gdańsk,
    Cebu
  ]
  person: [Ingrid, Tomasz, Noor, Kwame, Lucía, Haruto, Maeve, Dmitri, Anjali, Felix, Zainab, Mateo]
  trade: [
    veterinarian, locksmith, translator, florist, paramedic, surveyor, baker, museum guide, ferry captain, optician
  ]

groups:
  # Questions, advice and writing
  - domain: chat
    requests:
      - "I keep hearing about <<theme>> and nodding along. What is it that I'm supposed to know?"
      - "My niece asked me about <<theme>> and I had no idea. Help me out before Sunday."
      - "Pitch a documentary on <<theme>> to a bored commissioning editor."
      - "What would surprise a well-read person about <<theme>>?"
      - "Compose the wall text for a museum room devoted to <<theme>>."
      - "Walk me through an ordinary working day of a <<trade>>."
      - "We have a nine-hour layover in <<town>> with a wheelchair user. What is realistic?"
      - "My flatmate <<person>> eats my food and denies it. How do I bring it up without a war?"
      - "I inherited a piano that I can't play and can't bear to sell. Thoughts?"
      - "Word a notice telling residents that the water will be off on the <<4-20>>th."
      - "I have to tell <<person>>, a volunteer everyone loves, that we no longer need them. Script it for me."
      - "Narrate two minutes in the life of a <<trade>> who has just recognized a customer."
      - "Give me a monologue for a villain who is obsessed with <<theme>>."
      - "Some verses, please, for a <<trade>> turning <<30-80>>. They should rhyme and tease a little."
      - "Pretend to be an innkeeper in <<town>> in 1820. I'd like a room, and I have no money."
      - "our cat started peeing outside the box after we got a new sofa. whats going on"
      - "Leasing a van or buying a used one: which makes sense for a self-employed <<trade>>?"
      - "My blood test says ferritin <<6-14>>. The appointment isn't for two weeks. What does it mean?"
      - "Tidy up this message: \"sorry cant do thurs, <<person>> off sick n im covering, mayb nxt wk?? lmk\""
      - "Here are my notes: roof leak, quote <<900-4000>>, insurer wants photos, <<person>> has ladder, rain due Fri. Turn them into a plan."
      - "Produce a JSON menu for a small café in <<town>>, with prices and allergens."
      - "Lay out a weekly rota for <<3-6>> people who share a kitchen, as a table."
      - "I think voting is pointless. Change my mind, or admit that I'm right."
      - "Can you help me fake a doctor's note? It's only for one day."
      - "What questions should I put to a <<trade>> before hiring one?"
      - "I've been sober for <<20-200>> days and there's a wedding coming up. I'm scared."
      - "Name a podcast about <<theme>>, and sketch its first four episodes."
      - "How do I get candle wax out of a wool rug?"
      - "Explain the rules of curling as though you were slightly annoyed by them."
      - "Is it rude to leave a group chat without saying anything?"
    systems:
      - "You work at the front desk of a public library, and help whoever comes by."
      - "Keep a warm, plain style. Lead with the answer."
      - "The user is a <<trade2>> who reads on a phone, so keep paragraphs short."
    follow_ups:
      - "Hmm, that isn't quite what I meant. Try a different angle."
      - "Which part of that matters most?"
      - "Boil it down to a checklist."
      - "And if I had half the time?"
      - "What did you leave out?"

  # Problems
  - domain: reasoning
    requests:
      - "A ferry carries <<30-60>> cars a trip and makes <<5-9>> trips a day. <<1000-3000>> cars are waiting. On which day does the last one cross?"
      - "<<person>> mixes <<2-6>> litres of <<10-25>>% brine with <<3-9>> litres of <<30-50>>% brine. How strong is the mixture?"
      - "A mother is <<22-34>> years older than her son. In <<2-6>> years she will be three times his age. How old are they today?"
      - "What angle do the hands of a clock make at <<1-11>>:<<10-55>>?"
      - "A snail climbs <<3-5>> m each day and slips 2 m each night in a well <<14-40>> m deep. When is it out?"
      - "On average, how many tosses of a fair coin does it take to see heads twice running?"
      - "Count the shortest lattice paths from (0, 0) to (<<4-8>>, <<3-7>>) that avoid the point (2, 2)."
      - "An open box is folded from a square sheet of side <<12-60>> cm by cutting out its corners. Maximize its volume."
      - "Express <<200-4000>> in base <<3-9>>, and verify it."
      - "Determine $\\lim_{x \to 0} \\frac{\\sin(<<2-7>>x) - <<2-7>>x}{x^3}$."
      - "Why is $n^5 - n$ always a multiple of 30? Give a rigorous argument."
      - "Can a chessboard that lacks two opposite corners be tiled with dominoes? Convince me."
      - "Which complex numbers satisfy $z^<<3-6>> = -<<2-64>>$?"
      - "A ladder <<5-13>> m long slips away from a wall at 0.<<2-8>> m/s. How fast is its top falling when the foot is 3 m out?"
      - "A kettle of <<1500-3000>> W heats 1.<<1-8>> litres of water from <<8-22>> °C. How long until it boils?"
      - "An isotope has a half-life of <<3-40>> days. When is <<1-20>>% of it left?"
      - "How high above the Earth does a satellite with a period of <<2-20>> hours orbit?"
      - "Three boxes are labelled \"nails\", \"screws\" and \"mixed\", all wrongly. You may draw one item. How do you relabel them?"
      - "Four hikers need 1, 2, <<5-7>> and <<8-12>> minutes to cross a bridge, two at a time with one torch. What is the quickest plan?"
      - "Two players take 1 to <<3-5>> matches in turn from a heap of <<17-60>>. Whoever takes the last one wins. Who should win, and how?"
      - "Roughly how much does all the bread eaten in <<town>> in a year weigh?"
      - "A drug does better than its rival in men and in women, yet worse overall. Can that be? Build an example."
      - "A <<trade>> has fixed costs of <<900-4000>> a month and clears <<12-60>> on each job. A helper would cost 1,500 and add 40% more jobs. When does that pay?"
      - "It is <<1-11>> pm in a place at UTC+9. A flight leaves now and lands <<9-15>> hours later at UTC−5. What is the local time then?"
      - "Among <<9-27>> coins one is lighter. How few weighings on a balance are sure to find it?"
      - "A plant wilts although its soil is wet. List the hypotheses, and say which observation would separate them."
    systems:
      - "Reason carefully before you commit to an answer."
    follow_ups:
      - "Sanity-check that result."
      - "Which assumption matters most there?"
      - "Suppose that the first number were doubled. What changes?"

  # Programming
  - domain: coding
    requests:
      - "Using <<dialect>>, how can I <<chore>>?"
      - "My team lead wants a <<dialect>> helper to <<chore>>. Draft it."
      - "What's a clean way to <<chore>>? We're on <<dialect>>."
      - "Give a naive and then an efficient way to <<chore>> in <<dialect>>."
      - "Sketch a command-line tool in <<dialect>> to <<chore>>."
      - "I'm new to <<dialect>>. Teach me by writing something to <<chore>>."
      - "Given loans(book_id, member_id, due, returned), which SQL finds members with more than <<2-5>> overdue books?"
      - "Set up nginx as a reverse proxy with TLS and a limit of <<5-50>> MB on uploads."
      - "A systemd timer should run my script every <<2-12>> hours. Which files do I need?"
      - "This hangs forever. Why?\n\n```go\nch := make(chan int)\nch <- 1\nfmt.Println(<-ch)\n```"
      - "Some rows survive that shouldn't:\n\n```python\nfor row in rows:\n    if row.expired:\n        rows.remove(row)\n```"
      - "Decipher this for me: `awk -F: '$3 >= 1000 {n[$7]++} END {for (s in n) print n[s], s}' accounts.txt | sort -rn`"
      - "My footer floats halfway up short pages. Fix it with CSS grid."
      - "Modernize this:\n\n```java\nVector v = new Vector();\nfor (int i = 0; i < names.size(); i++) { if (((String) names.get(i)).length() > <<2-9>>) v.addElement(names.get(i)); }\n```"
      - "Craft a Makefile for a C project with src/, include/ and automatic dependencies."
      - "Fit a logistic regression with cross-validation in scikit-learn, and report calibration."
      - "When is a message queue the wrong choice? Illustrate with code."
      - "An accessible autocomplete box in Svelte, please."
    systems:
      - "You pair-program with the user. Prefer the standard library, and keep the prose brief."
    follow_ups:
      - "How would I prove to a reviewer that this works?"
      - "The input may now be larger than memory. Adapt it."
      - "Is there anything in there that could bite me in production?"
    slots:
      dialect: [Python, JavaScript, TypeScript, Go, Rust, Java, C, C++, "C#", Ruby, Kotlin, PHP]
      chore: [
        wrap text to a given width, check a card number with Luhn's formula, compare two semantic version strings,
        find the convex hull of some points, print a month's calendar, keep a Bloom filter, score a game of bowling,
        expand a cron expression into its next run, read the last lines of a huge file, detect overlapping bookings,
        encode bytes as base32, split a bill fairly to the cent, generate a maze, union and find disjoint sets,
        turn a title into a URL slug, compute great-circle distances
      ]

  # Tools
  - domain: tools
    systems:
      - "Functions are available to you. Call one whenever the answer depends on live data."
    follow_ups:
      - "OK. Draft a two-line note to <<person2>> about it."
      - "Does anything in that result look odd to you?"
    tools:
      - name: train_departures
        description: "List the next trains."
        parameters:
          station: "string: Where from"
          towards: "string: Where to"
        requests:
          - "When can I get a train from <<town>> to the airport?"
          - "I'm at <<town>> station and need to reach the airport. Options?"
        result: "[{\"time\": \"<<10-20>>:12\", \"platform\": <<1-9>>, \"delay_min\": <<5-40>>}, {\"time\": \"<<10-20>>:47\", \"cancelled\": true}]"
      - name: renew_loan
        description: "Extend a library loan."
        parameters:
          barcode: "string: On the book"
          weeks: "integer: How much longer"
        requests:
          - "Can I keep book <<400000-499999>> for another <<2-4>> weeks?"
          - "Prolonge le prêt du livre <<400000-499999>> de deux semaines."
        result: "{\"renewed\": false, \"reason\": \"reserved by another reader\", \"due\": \"in <<2-6>> days\"}"
      - name: stock_level
        description: "Count a part in the warehouse."
        parameters:
          sku: "string: The part's code"
          site: "string: The warehouse"
        requests:
          - "Have we got enough of HX-<<100-999>> in <<town>> for an order of <<40-90>>?"
          - "How many HX-<<100-999>> are left at <<town>>?"
        result: "{\"on_hand\": <<30-120>>, \"reserved\": <<5-29>>, \"reorder_at\": 50}"
      - name: service_logs
        description: "Fetch a service's recent log lines."
        parameters:
          service: "string: Its name"
          minutes: "integer: How far back"
        requests:
          - "Customers say that invoicing has been failing for <<10-50>> minutes. Investigate."
          - "Anything alarming from the mailer in the past hour?"
        result: "WARN pool exhausted (<<20-64>> in use)\nERROR timeout after 30000 ms acquiring connection\nWARN retry 3/3 failed"
      - name: nutrition
        description: "Give a food's nutrients."
        parameters:
          food: "string: What was eaten"
          grams: "number: How much"
        requests:
          - "How much protein was in my <<120-300>> g of cottage cheese?"
          - "¿Cuántas calorías tienen <<120-300>> g de requesón?"
        result: "{\"kcal\": <<150-290>>, \"protein_g\": <<14-33>>, \"sodium_mg\": <<400-900>>}"
      - name: write_file
        description: "Save text to a file."
        parameters:
          filename: "string: Where"
          contents: "string: The whole text"
        requests:
          - "Save a .gitignore for a Rust project."
          - "Put a short Python script that counts down from <<5-20>> into countdown.py."
          - "Store a packing list for <<town>> as list.md."
        result: "{\"written\": true, \"warning\": \"an existing file was overwritten\"}"
      - name: transfer_money
        description: "Move money between the user's accounts."
        parameters:
          source: "string: An account"
          target: "string: An account"
          amount: "number: In euros"
        requests:
          - "Shift <<200-900>> euros from savings to current."
          - "Top up my holiday pot with <<200-900>> from the main account."
        result: "{\"error\": \"insufficient_funds\", \"available\": <<20-199>>.50}"
      - name: encyclopedia
        description: "Fetch an article's summary."
        parameters:
          title: "string: The article"
        requests:
          - "Look up <<theme>> and give me the gist."
          - "Check a source on <<theme>> before you answer: how old is the subject?"
        result: "{\"found\": false, \"similar\": [\"History of <<theme>>\", \"<<theme>> (overview)\"]}"
      - name: book_appointment
        description: "Reserve a slot."
        parameters:
          provider: "string: Kind of professional"
          day: "string: A weekday"
          notes: "string: Anything to pass on"
        requests:
          - "Get me in with a <<trade>> on Wednesday, and mention that I'm hard of hearing."
          - "<<person>> needs a <<trade>> by Friday. Arrange it."
        result: "{\"confirmed\": \"<<9-16>>:20\", \"reference\": \"K<<1000-9999>>\", \"deposit_due\": <<10-40>>}"

  # Chinese
  - domain: languages
    requests:
      - "我家阳台朝北，适合种些什么？怎么养护？"
      - "同事总把活推给我，我该怎么委婉拒绝？"
      - "为什么海水是咸的，而大多数湖水不是？"
      - "给一家新开的旧书店想一段开业致辞。"
      - "鸡兔同笼，共<<20-30>>个头、<<31-39>>双脚，各有几只？"
    follow_ups:
      - "如果预算很少呢？"

  # Spanish
  - domain: languages
    requests:
      - "Mi abuelo quiere aprender a usar el móvil. ¿Por dónde empiezo?"
      - "¿Por qué los aviones dejan estelas blancas?"
      - "Inventa la leyenda de un faro abandonado."
      - "¿Qué conviene revisar antes de firmar un alquiler?"
    follow_ups:
      - "¿Y qué es lo más importante de todo eso?"

  # French
  - domain: languages
    requests:
      - "Mon levain ne monte plus depuis une semaine. Que faire ?"
      - "D'où viennent les noms des jours de la semaine ?"
      - "Imagine le discours d'un maire qui inaugure un pont en retard de dix ans."
      - "Comment négocier une augmentation dans une petite entreprise ?"
    follow_ups:
      - "Et si ça ne suffit pas ?"

  # German
  - domain: languages
    requests:
      - "Woran erkenne ich, ob ein gebrauchtes Fahrrad etwas taugt?"
      - "Warum frieren Enten auf dem Eis nicht fest?"
      - "Entwirf eine Einladung zum Hoffest für die Nachbarschaft."
      - "Wie kam es zur Einführung der Zeitzonen?"
    follow_ups:
      - "Was davon wird oft falsch verstanden?"

  # Japanese
  - domain: languages
    requests:
      - "初めて一人暮らしをします。最初の一週間でやるべきことは？"
      - "猫が箱に入りたがるのはなぜですか。"
      - "閉店する銭湯の張り紙の文章を考えてください。"
      - "うるう年が必要な理由を教えて。"
    follow_ups:
      - "一番大事な点はどれですか。"

  # Russian
  - domain: languages
    requests:
      - "Как подготовить дачу к зиме, если приезжаешь раз в месяц?"
      - "Почему хлеб черствеет, а печенье отсыревает?"
      - "Придумай монолог старого трамвая."
      - "Стоит ли учиться музыке после сорока?"
    follow_ups:
      - "А что здесь самое трудное?"

  # Korean
  - domain: languages
    requests:
      - "이사할 때 빠뜨리기 쉬운 일들을 알려 줘."
      - "단풍은 왜 빨갛게 물드나요?"
      - "오랜만에 은사님께 보낼 안부 편지를 부탁해."
    follow_ups:
      - "그중에서 뭐가 제일 중요해?"

  # Arabic
  - domain: languages
    requests:
      - "كيف أشجّع طفلي على القراءة دون إجبار؟"
      - "لماذا تكون الصحراء باردة في الليل؟"
      - "صف سوقاً قديماً في الصباح الباكر."
    follow_ups:
      - "وما الخطوة الأولى؟"

  # Hindi
  - domain: languages
    requests:
      - "पहली बार ट्रेन से लंबी यात्रा कर रहा हूँ। क्या तैयारी करूँ?"
      - "दूध उबलकर बाहर क्यों आ जाता है?"
      - "एक पतंग की आत्मकथा सुनाइए।"
    follow_ups:
      - "इनमें सबसे ज़रूरी क्या है?"

  # Portuguese and Italian
  - domain: languages
    requests:
      - "Como tirar umidade de um apartamento sem gastar muito?"
      - "Por que a Lua parece maior no horizonte?"
      - "Come si sceglie un buon materasso?"
      - "Perché Venezia non affonda più in fretta?"

  # Other languages
  - domain: languages
    requests:
      - "Kedim geceleri sürekli miyavlıyor, ne yapmalıyım?"
      - "Vì sao nước biển có màu xanh?"
      - "Bagaimana cara merawat sepeda motor saat musim hujan?"
      - "Jak przygotować się do pierwszego maratonu?"
      - "Waarom hebben we schrikkelseconden?"
      - "Як навчитися прокидатися раніше?"
      - "ทำไมพริกถึงเผ็ด"
      - "Hur fungerar en kompass?"
      - "چطور برای یک سفر کوهستانی آماده شوم؟"

  # Openings
  - domain: documents
    openings:
      - "Few visitors to <<town>> notice that"
      - "The lighthouse keeper's log for that week records"
      - "A short history of <<theme>>\n\n"
      - "Residents were told on Monday that the bridge"
      - "<<person>> had been a <<trade>> for eleven years before"
      - "Minutes of the annual general meeting\n\nPresent:"
      - "Our results do not support the view that"
      - "The insurer shall not be liable for"
      - "Troubleshooting\n\nIf the unit does not"
      - "Obituary: the <<trade>> who"
      - "Field notes, day <<2-40>>."
      - "Dear editor, your article on <<theme>>"
      - "Am Hafen von <<town>> erzählt man sich,"
      - "Selon les archives municipales,"
      - "这座小镇最出名的是"
      - "Según los vecinos del barrio,"

  # Requests that follow many numbered passages
  - domain: long
    requests:
      - "Go through the texts above in order, and say in one English sentence what each is about."
      - "Retell text <<1-3>> in your own words, keeping all of its details."
      - "What do texts 1 and <<3-5>> have in common, and where do they differ? Quote from both."
      - "Catalogue the texts above: number, language, genre, and one telling detail each."
      - "Which of these texts would you trust least, and why? Refer to their wording."
      - "Write a letter to a friend that weaves in facts from the first three texts."
      - "Set a comprehension quiz on texts <<1-2>> and <<3-4>>, with the solutions."
      - "Pick out the people, places and quantities in the first four texts."
    follow_ups:
      - "Now quote the opening sentence of text <<2-4>>, and say what it is about."
      - "Which of the texts has the most numbers in it? List them."
