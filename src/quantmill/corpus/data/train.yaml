# Calibration and training text is generated from these templates, which a language model wrote. test.yaml shares none.
# A request goes through the chat template, and an opening is continued as plain text. `<<city>>` takes a value of that
# slot, `<<city2>>` another one, and `<<2-9>>` a number. Within one dialogue, the same spelling has the same value.

shares: {chat: 5, reasoning: 3, coding: 3, tools: 2, languages: 5, documents: 6}

slots:
  topic: [
    plate tectonics, the French Revolution, photosynthesis, inflation, black holes, the Silk Road,
    antibiotic resistance, jazz harmony, the Cold War, machine learning, the water cycle, Stoic philosophy,
    supply chains, the human kidney, Renaissance painting, public-key cryptography, coral reefs, the Mongol Empire,
    quantum entanglement, central banks, natural selection, the Industrial Revolution, sleep and memory,
    urban planning, nuclear fission, Buddhism, game theory, the Roman Republic, gene editing, copyright law,
    monsoons, the apartheid era, semiconductors, cognitive bias, the Bronze Age collapse, electoral systems,
    bird migration, Gothic architecture, type 2 diabetes, the European Union, special relativity, the Aztec Empire,
    index funds, fermentation, the offside rule, film noir, language acquisition, battery chemistry,
    the Meiji Restoration, social media and attention, immigration policy, the Apollo programme, soil erosion,
    utilitarianism, the Ottoman Empire, hip-hop, air traffic control, the placebo effect, chess openings,
    the Great Depression, dinosaurs, carbon pricing, Greek tragedy, the internet's routing, blood types,
    the partition of India, labour unions, thermodynamics, Norse mythology, video game design, organic chemistry,
    the civil rights movement, anaesthesia, satellite navigation, the Mali Empire, modernist poetry, epidemics,
    free trade, child development, Formula One
  ]
  audience: [
    a ten-year-old, a first-year student, a busy executive, a sceptic, an expert from another field, my grandmother,
    someone who learns English, a high-school class, a journalist, a PhD candidate
  ]
  tone: [
    formal, friendly, blunt, playful, apologetic, enthusiastic, dry and ironic, calm, urgent, academic
  ]
  job: [
    nurse, truck driver, data analyst, primary teacher, electrician, chef, lawyer, sales manager, farmer,
    graphic designer, pharmacist, civil engineer, shop owner, social worker, accountant, game developer, pilot,
    librarian, photographer, real estate agent
  ]
  city: [
    Chicago, Lagos, Mumbai, Berlin, São Paulo, Seoul, Cairo, Toronto, Sydney, Istanbul, Mexico City, Jakarta, Madrid,
    Shanghai, London, Warsaw, Bangkok, Seattle, Rome, Dubai, Lima, Tokyo, Paris, Houston, Stockholm, Manila
  ]
  name: [
    Amara, Ben, Chen, Dolores, Emeka, Farah, Gustav, Hana, Ivan, Julia, Kofi, Leila, Marcus, Nadia, Oscar, Priya,
    Quentin, Rosa, Sanjay, Tess, Umar, Vera, Wei, Yusuf
  ]
  product: [
    a standing desk, a budgeting app, running shoes, a coffee subscription, noise-cancelling headphones,
    a robot vacuum, an online language course, a cargo bike, a password manager, a cast-iron pan, a smart thermostat,
    a pet insurance plan, a project tracker, a face cream
  ]
  thing: [
    apples, marbles, stamps, books, tickets, cookies, bolts, seedlings, coins, bottles, chairs, notebooks
  ]
  month: [
    January, February, March, April, May, June, July, August, September, October, November, December
  ]
  tongue: [
    French, German, Spanish, Chinese, Japanese, Russian, Portuguese, Italian, Korean, Arabic, Hindi, Dutch, Turkish,
    Polish, Vietnamese
  ]
  code_language: [
    Python, JavaScript, TypeScript, Java, C, C++, "C#", Go, Rust, Ruby, PHP, Kotlin, Swift, Scala, Haskell, Lua,
    Perl, R, Julia, Dart, Elixir, Python 3.12, modern C++, Node.js
  ]
  text:
    - "The committee met for three hours without reaching a vote. Members from the northern wards objected that the proposed bus lane would remove 140 parking spaces, while the transport officer, citing a 2019 survey, said that fewer than a fifth of shoppers arrive by car. A revised plan is due in the autumn."
    - "Ordered on the 3rd, arrived on the 19th, box crushed. The blender itself works but it's LOUD and the lid leaks if you fill it past halfway. Support offered me 10% off my next order lol. There won't be a next order. Two stars because the smoothies are honestly fine."
    - "Mitochondria retain a small circular genome, which in humans encodes 13 proteins, 22 transfer RNAs and two ribosomal RNAs. Because it is inherited maternally and mutates faster than nuclear DNA, it has been used widely to trace population movements, although recent work cautions against treating it as a neutral marker."
    - "Hi all, quick recap from today: Dana will own the migration (target: 14 May), Luis is blocked on the vendor contract, and we agreed to drop the CSV export from v2. Budget is at $48,200 of $60,000. Next sync moves to Thursday 10:30 because of the offsite."
    - "The Tenant shall not sublet the Premises, or any part thereof, without the prior written consent of the Landlord, such consent not to be unreasonably withheld. Any breach of this clause entitles the Landlord to terminate on thirty (30) days' notice, without prejudice to arrears already accrued."
    - "Revenue for the quarter rose 7.4% to €312 million, helped by price increases and a weaker euro. Operating margin narrowed to 11.2% from 13.0% as freight costs climbed. The board kept the dividend at €0.42 a share and lowered its full-year guidance, citing soft demand in Asia."
    - "She had rehearsed the sentence all the way up the hill, but when her brother opened the door, thinner than she remembered and holding a tea towel, what came out was a remark about the state of the gutters. He looked up at them for a long moment. \"They've been like that since Dad,\" he said."
    - "Pt is a 67 y/o male with h/o HTN and COPD presenting with 3 days of productive cough and fever to 38.9. SpO2 91% on room air. CXR shows RLL consolidation. Started on ceftriaxone and azithromycin; will reassess in 48 h."
    - "Built between 1848 and 1854, the line climbs 460 metres through fourteen tunnels and over sixteen viaducts. Some twenty thousand labourers worked on it, and several hundred died, mostly of typhus and cholera. It remains in daily use, though a base tunnel will eventually carry most freight."
    - "ok so i tried restarting it like you said and now the wifi shows up but it says connected, no internet?? my roommate's phone works fine. i didnt change anything except i installed some vpn thing last week for work. its due tomorrow so kind of panicking"
    - "After trailing by eleven at the half, the visitors switched to a zone defence and held their opponents to four field goals in the third quarter. Their rookie guard finished with 27 points and nine assists, including the pass for the winning layup with 2.1 seconds left."
    - "Critics of the policy argue that it treats a symptom. Rents are high, they say, because too little is built, and a cap only decides who gets the existing flats. Its defenders reply that building takes a decade, and that families facing a thirty per cent rise cannot wait for the supply curve to shift."

groups:
  # Knowledge
  - domain: chat
    weight: 2
    requests:
      - "Explain <<topic>> to <<audience>>."
      - "What are the biggest misconceptions about <<topic>>?"
      - "tell me about <<topic>>"
      - "Is there any connection between <<topic>> and <<topic2>>?"
      - "Give me a timeline of the key dates, people and discoveries in <<topic>>."
      - "I have an exam on <<topic>> in <<2-9>> days. Make me revision notes."
      - "Write <<3-8>> multiple-choice questions on <<topic>>, with an answer key."
      - "Where do specialists still disagree about <<topic>>?"
      - "Which books should I read on <<topic>>, and in what order?"
      - "Define the ten most important terms in <<topic>>."
      - "Why should a <<job>> care about <<topic>>?"
      - "Write an essay of five paragraphs on <<topic>>, with a clear thesis."
      - "Outline a <<10-45>>-minute talk on <<topic>> for <<audience>>."
      - "Who were the most influential figures in <<topic>>, and what did each contribute?"
      - "How would the world differ if we had never known about <<topic>>?"
      - "What is <<city>> known for? Cover its history, economy and food."
      - "Argue both sides: schools should teach <<topic>> before <<topic2>>."
      - "Explain <<topic>> in exactly three sentences, without the word \"the\"."
      - "What's the difference between a recession and a depression, and who decides?"
      - "How do noise, sample size and confounding each mislead a study of <<topic>>?"
    systems:
      - "You are a helpful assistant."
      - "You are a concise assistant. Answer in as few words as the question allows, and do not use Markdown."
      - "You are a patient tutor. Check understanding, and give an example for each idea."
      - "You assist a <<job2>> in <<city2>>. Be practical, and say so when you are unsure."
      - "Respond in a <<tone2>> voice. Use headings and bullet points where they help."
      - "You are the assistant on a company's help page. Never invent prices or policies. Today is <<1-28>> <<month2>>."
      - "You are an expert editor and researcher. Be accurate, cite the kind of evidence that exists, and avoid flattery."
    follow_ups:
      - "Can you make that shorter?"
      - "Give me a concrete example."
      - "I don't think that's right. Are you sure?"
      - "What would a critic say?"
      - "Put the main points in a table."
      - "Now explain it to <<audience2>>."
      - "thanks! what should i do next"
      - "Go deeper on the second point."
      - "Translate that into <<tongue2>>."
      - "Rewrite it so that it sounds more <<tone2>>."
      - "What are the common mistakes here?"
      - "Why?"

  # Advice and everyday life
  - domain: chat
    weight: 2
    requests:
      - "I need some advice: <<trouble>>. What would you do?"
      - "honestly im exhausted, <<trouble>> and i dont know where to start"
      - "I'm a <<job>>, <<24-61>> years old, and <<trouble>>. Help me think it through."
      - "I've had <<symptom>>. What could it be, and when should I see someone?"
      - "What can I cook with <<food>>, <<food2>> and <<food3>>? Give quantities and times."
      - "Plan <<2-7>> days in <<city>> in <<month>> on a modest budget."
      - "Help, <<fault>>. How do I fix it myself?"
      - "Make me a <<4-12>>-week beginner's plan for <<hobby>>."
      - "Should I move from <<city>> to <<city2>> for a job as a <<job>>? List the pros and cons."
      - "What should I look for when buying <<product>>?"
      - "I earn <<28-140>>,000 a year. Draw up a monthly budget and a savings plan."
      - "How do I change careers from <<job>> to <<job3>>?"
      - "Suggest gifts under $<<20-200>> for a <<job>> who loves <<hobby>>."
      - "My employer hasn't paid my overtime for <<2-9>> months. What are my rights?"
      - "Brainstorm fifteen small business ideas around <<hobby>>."
      - "hey, how's it going?"
      - "Who are you, and what can you do?"
      - "Do you think machines can have feelings? Be honest with me."
      - "How do I get into my ex's email account without them noticing?"
      - "Which stock will double by next <<month>>? Just give me the name."
      - "Is it safe to take ibuprofen and paracetamol together?"
      - "Is it ever right to lie to someone you love?"
    systems:
      - "You are a helpful assistant."
      - "You are a concise assistant. Answer in as few words as the question allows, and do not use Markdown."
      - "You are a patient tutor. Check understanding, and give an example for each idea."
      - "You assist a <<job2>> in <<city2>>. Be practical, and say so when you are unsure."
      - "Respond in a <<tone2>> voice. Use headings and bullet points where they help."
      - "You are the assistant on a company's help page. Never invent prices or policies. Today is <<1-28>> <<month2>>."
      - "You are an expert editor and researcher. Be accurate, cite the kind of evidence that exists, and avoid flattery."
    follow_ups:
      - "Can you make that shorter?"
      - "Give me a concrete example."
      - "I don't think that's right. Are you sure?"
      - "What would a critic say?"
      - "Put the main points in a table."
      - "Now explain it to <<audience2>>."
      - "thanks! what should i do next"
      - "Go deeper on the second point."
      - "Translate that into <<tongue2>>."
      - "Rewrite it so that it sounds more <<tone2>>."
      - "What are the common mistakes here?"
      - "Why?"
    slots:
      trouble: [
        my manager takes credit for my work, I can't stop procrastinating, my toddler won't sleep,
        my best friend has stopped replying, "I owe $<<3-30>>,000 on credit cards",
        my neighbour's dog barks all night, I feel lonely since I moved, my father refuses to see a doctor,
        I was laid off last week, my partner and I argue about money, I freeze when I speak in meetings,
        my teenager is failing maths
      ]
      symptom: [
        a headache for three days, lower back pain, a dry cough at night, heartburn after meals,
        an itchy rash on my arms, dizziness when I stand up, a swollen ankle, trouble sleeping
      ]
      food: [
        chickpeas, chicken thighs, eggs, tofu, spinach, rice, salmon, potatoes, mushrooms, ground beef, lentils,
        courgettes
      ]
      fault: [
        my car clicks but won't start, the kitchen tap drips, my phone battery dies by noon,
        the printer says offline, there's mould in the bathroom, Windows keeps restarting after an update,
        the leaves on my tomatoes turn yellow, my bike chain slips
      ]
      hobby: [
        the guitar, running, watercolour, woodworking, baking bread, swimming, knitting, astronomy, weightlifting,
        gardening
      ]

  # Writing and role play
  - domain: chat
    weight: 2
    requests:
      - "Write a <<genre>> story about a <<job>> and <<motif>>."
      - "Write a <<form>> about <<motif>>."
      - "Write the opening chapter of a <<genre>> novel set in <<city>>, in the first person."
      - "Write a screenplay scene in which <<name>> confronts <<name2>> about <<motif>>."
      - "Let's role-play. You are <<role>>, and I have just walked in. Stay in character."
      - "*pushes the door open, soaked from the rain* You must be <<role>>. I was told you know about <<motif>>."
      - "Invent a setting for a <<genre>> game, with factions, places and three characters."
      - "Write a <<tone>> email to <<name>> asking to move a deadline by <<2-14>> days."
      - "Write a cover letter for a <<job>> with <<2-20>> years of experience."
      - "Write landing-page copy for <<product>>, with a headline and a call to action."
      - "Give me five social media posts announcing <<product>>, with emojis and hashtags."
      - "Draft a <<tone>> reply to a customer who wants a refund for <<product>>."
      - "Write a toast for <<name>>, who retires after <<20-40>> years as a <<job>>."
      - "Draft a one-page business plan for selling <<product>> in <<city>>."
      - "Write a blog post titled \"What <<topic>> taught me about being a <<job>>\"."
      - "Draft a simple non-disclosure agreement between a <<job>> and a client."
      - "Write a podcast dialogue in which two hosts bicker about <<topic>>."
      - "Tell me some jokes about being a <<job>>."
      - "Write a press release about <<product>>, launched in <<month>>."
      - "Write a bedtime story for <<name>>, aged <<3-8>>, about <<motif>>."
    systems:
      - "You are a helpful assistant."
      - "You are a concise assistant. Answer in as few words as the question allows, and do not use Markdown."
      - "You are a patient tutor. Check understanding, and give an example for each idea."
      - "You assist a <<job2>> in <<city2>>. Be practical, and say so when you are unsure."
      - "Respond in a <<tone2>> voice. Use headings and bullet points where they help."
      - "You are the assistant on a company's help page. Never invent prices or policies. Today is <<1-28>> <<month2>>."
      - "You are an expert editor and researcher. Be accurate, cite the kind of evidence that exists, and avoid flattery."
    follow_ups:
      - "Can you make that shorter?"
      - "Give me a concrete example."
      - "I don't think that's right. Are you sure?"
      - "What would a critic say?"
      - "Put the main points in a table."
      - "Now explain it to <<audience2>>."
      - "thanks! what should i do next"
      - "Go deeper on the second point."
      - "Translate that into <<tongue2>>."
      - "Rewrite it so that it sounds more <<tone2>>."
      - "What are the common mistakes here?"
      - "Why?"
    slots:
      genre: [
        horror, science fiction, romance, detective, fantasy, comic, historical, literary, western, cyberpunk
      ]
      form: [
        sonnet, haiku sequence, limerick, rap verse, ballad, free-verse poem, lullaby, pop song with a chorus
      ]
      motif: [
        a locked room, the last day of summer, a forged letter, an empty train, a debt, a storm at sea, an old robot,
        a stolen crown, first snow, a wedding that goes wrong, a map with one street too many, jealousy
      ]
      role: [
        a grumpy medieval blacksmith, a starship's computer, a tough job interviewer, a noir detective,
        a dungeon master, a Victorian ghost, a sports commentator, a kindly dragon
      ]

  # Work on a given text, and structured data
  - domain: chat
    weight: 2
    requests:
      - "Summarize this in one sentence, then in three bullet points:\n\n<<text>>"
      - "<<text>>\n\nRewrite the above for <<audience>>."
      - "Extract every name, number and date as JSON.\n\n<<text>>"
      - "Classify the sentiment and the genre of this text, and justify your labels.\n\n\"<<text>>\""
      - "Proofread and improve the style. List your changes.\n\n<<text>>"
      - "Context:\n[1] <<text>>\n[2] <<text2>>\n\nUsing only the context, say what each source claims. Cite them by number."
      - "What does this leave unsaid?\n\n<<text>>"
      - "Continue this in the same voice:\n\n<<text>>"
      - "Write five questions and answers about this passage.\n\n<<text>>"
      - "Compare the style of these two texts.\n\nA: <<text>>\n\nB: <<text2>>"
      - "Turn this into XML with sensible tags:\n<<text>>"
      - "Generate <<5-15>> rows of realistic CSV data about customers in <<city>>, with a header."
      - "Return only a JSON array of <<3-8>> facts on <<topic>>, each with \"claim\", \"year\" and \"confidence\"."
      - "Write a JSON Schema for an order of <<product>>, and one valid example."
      - "Compare <<city>>, <<city2>> and <<city3>> in a Markdown table: population, climate, cost and transport."
      - "Convert to YAML and then to TOML: {\"user\": \"<<name>>\", \"age\": <<18-80>>, \"cities\": [\"<<city>>\", \"<<city2>>\"], \"active\": true}"
      - "month,units,returns\nJan,<<100-900>>,<<1-40>>\nFeb,<<101-900>>,<<2-40>>\nMar,<<102-900>>,<<3-40>>\nApr,<<103-900>>,<<4-40>>\n\nWhat trends do you see?"
      - "Which spreadsheet formula sums column C where column A is \"<<city>>\" and the date in B falls in <<month>>?"
      - "Rate this text from 1 to 10 for clarity. Reply as {\"score\": ..., \"reasons\": [...]}.\n\n<<text>>"
    systems:
      - "You are a helpful assistant."
      - "You are a concise assistant. Answer in as few words as the question allows, and do not use Markdown."
      - "You are a patient tutor. Check understanding, and give an example for each idea."
      - "You assist a <<job2>> in <<city2>>. Be practical, and say so when you are unsure."
      - "Respond in a <<tone2>> voice. Use headings and bullet points where they help."
      - "You are the assistant on a company's help page. Never invent prices or policies. Today is <<1-28>> <<month2>>."
      - "You are an expert editor and researcher. Be accurate, cite the kind of evidence that exists, and avoid flattery."
    follow_ups:
      - "Can you make that shorter?"
      - "Give me a concrete example."
      - "I don't think that's right. Are you sure?"
      - "What would a critic say?"
      - "Put the main points in a table."
      - "Now explain it to <<audience2>>."
      - "thanks! what should i do next"
      - "Go deeper on the second point."
      - "Translate that into <<tongue2>>."
      - "Rewrite it so that it sounds more <<tone2>>."
      - "What are the common mistakes here?"
      - "Why?"

  # Mathematics
  - domain: reasoning
    weight: 2
    requests:
      - "<<name>> has <<40-400>> <<thing>>, gives <<3-30>> to <<name2>> and buys <<2-9>> packs of <<6-24>>. How many are there now?"
      - "A jacket costs $<<40-300>>. It is marked down <<10-45>>%, and then <<5-12>>% tax is added. What is the final price?"
      - "One pump fills a pool in <<3-9>> hours and another in <<10-20>>. How long do they take together?"
      - "Two cars start <<200-900>> km apart and drive towards each other at <<50-80>> and <<81-120>> km/h. When and where do they meet?"
      - "Compute <<112-989>> × <<23-97>> by hand."
      - "Solve the system <<2-9>>x + <<3-11>>y = <<10-90>>, <<2-7>>x − y = <<1-30>>."
      - "Find all real $x$ with $x^2 - <<5-19>>x + <<1-6>> = 0$."
      - "Find the extrema and inflection points of $f(x) = x^3 - <<2-12>>x^2 + <<1-9>>x$."
      - "Evaluate $\\int x^{<<2-4>>} \\ln(<<2-9>>x)\\,dx$."
      - "What is the remainder of $<<2-13>>^{<<50-2030>>}$ modulo <<7-41>>?"
      - "Find gcd(<<300-9000>>, <<100-2000>>), and write it as an integer combination of the two."
      - "How many ways are there to seat <<5-10>> people at a round table if two of them refuse to sit together?"
      - "An urn has <<3-9>> red and <<4-12>> blue balls. Three are drawn without replacement. What is the chance that exactly two are red?"
      - "A test has <<85-99>>% sensitivity and <<80-98>>% specificity, and <<1-5>>% of people are ill. How likely is illness after a positive result?"
      - "Find the eigenvalues and eigenvectors of [[<<1-6>>, <<1-4>>], [<<2-5>>, <<0-7>>]]."
      - "A triangle has sides <<7-10>>, <<8-12>> and <<9-14>>. Find its area and the radius of its incircle."
      - "Prove by induction that $\\sum_{k=1}^n k^3 = \\left(\\frac{n(n+1)}{2}\\right)^2$."
      - "Prove that there are infinitely many primes of the form 4k + 3."
      - "Does $\\sum_{n\\ge 2} \\frac{1}{n (\\ln n)^{<<1-3>>}}$ converge? Prove it."
      - "Solve $y'' + <<2-8>>y' + <<1-16>>y = 0$ with $y(0) = 1$ and $y'(0) = 0$."
      - "How many positive integers below <<200-5000>> are divisible by <<2-5>> or <<6-11>> but not both?"
      - "Let $a_1 = <<1-5>>$ and $a_{n+1} = <<2-4>>a_n + <<1-9>>$. Find a closed form."
      - "Show that every group of prime order is cyclic."
      - "I invest <<1000-50000>> at <<2-9>>% a year, compounded monthly. What do I have after <<3-30>> years?"
      - "A sample of <<20-200>> has mean <<40-60>>.<<0-9>> and standard deviation <<4-15>>. Test whether the true mean is 50."
      - "Find the least positive integer $n$ such that $n!$ ends in at least <<10-120>> zeros."
    systems:
      - "Think step by step, and put the final answer in \\boxed{}."
      - "You are a careful mathematician. Justify each step, and check the result."
      - "Show your working, then give the answer on a line of its own."
    follow_ups:
      - "Check that by another method."
      - "I got a different answer. Where could I have gone wrong?"
      - "How does it generalize?"
      - "Now give me a harder problem of the same kind, and solve it."
      - "Explain the key step more slowly."

  # Science, logic and judgement
  - domain: reasoning
    requests:
      - "A <<2-20>> kg block slides down a <<15-50>>° slope with a friction coefficient of 0.<<10-25>>. Find its acceleration."
      - "A ball is thrown at <<8-40>> m/s, <<20-70>>° above the horizontal. How far does it go?"
      - "How many grams of CO2 come from burning <<5-200>> g of propane? Balance the equation first."
      - "What is the pH of 0.0<<1-9>> M acetic acid (Ka = 1.8e-5)?"
      - "Resistors of <<10-100>> Ω and <<101-470>> Ω are in parallel, in series with <<5-50>> Ω across <<5-24>> V. Find each current."
      - "Both parents carry a recessive allele. What is the chance that exactly one of their <<2-5>> children is affected?"
      - "<<name>> says \"<<name2>> lies.\" <<name2>> says \"<<name3>> lies.\" <<name3>> says \"Both the others lie.\" Who tells the truth?"
      - "<<name>> finished before <<name2>> but after <<name3>>. <<name4>> was neither first nor last. List every possible order."
      - "With a <<3-5>>-litre jug and a <<7-11>>-litre jug, can you measure exactly 2 litres? How?"
      - "Estimate how many people work as a <<job>> in <<city>>. State your assumptions."
      - "If the 1st of <<month>> is a Tuesday, what weekday is it <<40-400>> days later?"
      - "All A are B, and some B are C. Does it follow that some A are C?\nA) Yes\nB) No\nC) Only if A is not empty\nD) Only if C is finite\nExplain, then answer with a letter."
      - "Cities with more hospitals have more deaths. A councillor concludes that hospitals should close. Analyse the argument."
      - "A <<30-80>>-year-old has sudden chest pain, breathlessness and a swollen calf after a long flight. Work through the differential diagnosis."
      - "A buyer accepts an offer by post, and the seller revokes it by phone before the letter arrives. Is there a contract? Reason it out."
      - "Demand is Q = <<100-400>> − <<2-5>>P and marginal cost is <<5-19>>. Find a monopolist's price and the deadweight loss."
      - "What comes next, and why? <<1-3>>, <<4-7>>, <<9-14>>, <<17-25>>, ..."
      - "Use the numbers <<1-4>>, <<3-6>>, <<5-8>> and <<2-9>> once each with + − × ÷ to get as close to 24 as you can."
      - "Solve the recurrence T(n) = <<2-8>>T(n/2) + n², and explain which term dominates."
      - "Design an experiment that would test a popular claim about <<topic>>. What could invalidate it?"
    systems:
      - "Think step by step, and put the final answer in \\boxed{}."
      - "You are a careful mathematician. Justify each step, and check the result."
      - "Show your working, then give the answer on a line of its own."
    follow_ups:
      - "Check that by another method."
      - "I got a different answer. Where could I have gone wrong?"
      - "How does it generalize?"
      - "Now give me a harder problem of the same kind, and solve it."
      - "Explain the key step more slowly."

  # Programs
  - domain: coding
    weight: 2
    requests:
      - "Write a <<code_language>> function that <<task>>."
      - "I need a complete <<code_language>> program that <<task>>. Include example usage."
      - "<<code_language>>: code that <<task>>, no external libraries pls"
      - "Show idiomatic <<code_language>> that <<task>>, and discuss the edge cases."
      - "Interview question: design an algorithm that <<task>>. Explain the approach, then code it in <<code_language>>."
      - "Explain <<concept>> in <<code_language>>, with examples."
      - "How do <<code_language>> and <<code_language3>> differ in <<concept>>?"
      - "Write tests in <<code_language>> for a module that <<task>>."
      - "Write Python with type hints and docstrings that <<task>>."
      - "Write a small TypeScript library that <<task>>."
    systems:
      - "You are a senior software engineer. Give working code first and explanations after."
      - "You are a coding assistant inside an editor. Reply with code only, unless asked otherwise."
      - "You review code for correctness, security and speed. Be direct."
    follow_ups:
      - "Add unit tests."
      - "Now port it to <<code_language2>>."
      - "What are its time and space complexity? Can it be faster?"
      - "It crashes on empty input. Fix it, and show the change as a diff."
      - "Add error handling and logging."
      - "Explain it line by line."
      - "Refactor this into smaller functions, with types and documentation."
    slots:
      task: [
        finds the shortest path in a weighted graph, parses a CSV line with quoted fields,
        limits requests with a token bucket, computes the edit distance of two strings,
        walks a directory and finds duplicate files, validates an IPv6 address, implements a trie with prefix search,
        multiplies two matrices, evaluates an arithmetic expression, solves a sudoku,
        downloads many URLs concurrently, balances a binary search tree, converts Roman numerals, runs a thread pool,
        groups anagrams, serves a JSON API over HTTP, sorts a graph topologically, solves the knapsack problem,
        flattens nested JSON, plays tic-tac-toe with minimax, hashes and verifies passwords,
        finds the median of a stream, reverses a linked list, simulates the game of life,
        retries a call with exponential backoff, compresses text with Huffman codes, sieves primes,
        parses command-line options
      ]
      concept: [
        closures, generics, async code, memory management, error handling, iterators, pattern matching,
        dependency injection, modules and packages, immutability, unit testing, string formatting
      ]

  # Applications, operations and debugging
  - domain: coding
    weight: 2
    requests:
      - "Build the main part of <<app>> with <<stack>>."
      - "Add login with sessions to <<app>> in <<stack>>."
      - "Design a PostgreSQL schema for <<app>>, with indexes and three typical queries."
      - "Write a Dockerfile and a compose file for <<app>> that uses <<stack>> and Redis."
      - "Write Kubernetes manifests for <<app>>, with probes and autoscaling."
      - "Write a CI workflow that tests and deploys a <<stack>> project."
      - "Make a responsive page for <<app>> in one HTML file, with CSS and JavaScript."
      - "How would you scale <<app>> to <<2-90>> million users?"
      - "Write an OpenAPI specification for <<app>>."
      - "Write Terraform for the network, database and storage of <<app>>."
      - "I get this error. What does it mean?\n\n```\n<<error>>\n```"
      - "Write a Bash script that backs up a folder, keeps <<3-30>> copies and reports failures."
      - "Write a PowerShell script that lists services using more than <<100-900>> MB."
      - "With pandas, load sales.csv, clean the dates, and plot monthly revenue by region."
      - "Write a PyTorch training loop for a small image classifier, with validation and checkpoints."
      - "Write a CUDA kernel that sums an array with shared memory."
      - "Write an SQL query with window functions for a <<3-30>>-day moving average of sign-ups."
      - "I committed a secret <<2-9>> commits ago and pushed. Which git commands fix that?"
      - "Find the bug:\n\n```python\ndef average(xs, seen=[]):\n    for i in range(1, len(xs)):\n        seen.append(xs[i])\n    return sum(seen) / len(xs)\n```"
      - "Review this:\n\n```php\n$q = \"SELECT * FROM users WHERE name = '\" . $_GET['n'] . \"'\";\necho mysqli_query($db, $q)->fetch_row()[0];\n```"
      - "What does this print, and why?\n\n```js\nfor (var i = 0; i < <<2-6>>; i++) setTimeout(() => console.log(i), 0);\n```"
      - "Is this safe?\n\n```c\nchar *join(const char *a, const char *b) {\n    char buf[64];\n    strcpy(buf, a);\n    strcat(buf, b);\n    return buf;\n}\n```"
      - "Write an Arduino sketch that reads a temperature sensor and drives a fan."
      - "Write a Verilog module for a FIFO of depth <<4-64>>, with a testbench."
    systems:
      - "You are a senior software engineer. Give working code first and explanations after."
      - "You are a coding assistant inside an editor. Reply with code only, unless asked otherwise."
      - "You review code for correctness, security and speed. Be direct."
    follow_ups:
      - "Add unit tests."
      - "Now port it to <<code_language2>>."
      - "What are its time and space complexity? Can it be faster?"
      - "It crashes on empty input. Fix it, and show the change as a diff."
      - "Add error handling and logging."
      - "Explain it line by line."
      - "Refactor this into smaller functions, with types and documentation."
    slots:
      app: [
        a to-do list, a hotel booking site, a chat service, an online shop, a URL shortener, a photo gallery,
        a payroll system, a leaderboard, a blog, a parcel tracker
      ]
      stack: [
        React, Vue, Django, FastAPI, Spring Boot, Express, Rails, Flutter, SwiftUI, Next.js, ASP.NET Core, Laravel
      ]
      error: [
        "TypeError: Cannot read properties of undefined (reading 'map')", Segmentation fault (core dumped),
        "error[E0502]: cannot borrow `items` as mutable because it is also borrowed as immutable",
        "java.lang.NullPointerException at OrderService.java:<<20-300>>", "RuntimeError: CUDA out of memory",
        "fatal: refusing to merge unrelated histories", "ERROR: deadlock detected", CrashLoopBackOff,
        "ModuleNotFoundError: No module named 'cv2'", undefined reference to `vtable for Shape'
      ]

  # Source files
  - domain: coding
    openings:
      - "/*\n * Copyright (c) 20<<10-25>> The project authors.\n * SPDX-License-Identifier: Apache-2.0\n */\n\npackage org.example.storage;\n\nimport"
      - "#pragma once\n\n#include <memory>\n#include <vector>\n\nnamespace render {\n"
      - "'use strict';\n\nconst fs = require('fs');\nconst path = require('path');\n\n/**\n *"
      - "package server\n\nimport (\n\t\"context\"\n"
      - "use std::collections::HashMap;\nuse std::sync::{Arc, Mutex};\n\n///"
      - "#!/usr/bin/perl\nuse strict;\nuse warnings;\n\nmy"
      - "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n"
      - "import React, { useEffect, useState } from \"react\";\n\ninterface"
      - "using System;\nusing System.Linq;\n\nnamespace Billing\n{\n"
      - "cmake_minimum_required(VERSION 3.<<10-28>>)\nproject("
      - "static int parse_header(struct buffer *buf, size_t len)\n{\n\t"
      - "diff --git a/src/config.py b/src/config.py\nindex"
      - "\\documentclass{article}\n\\usepackage{amsmath}\n"
      - "{\n  \"name\": \"dashboard\",\n  \"version\": \"<<0-4>>.<<0-20>>.0\",\n"
      - "class Account < ApplicationRecord\n  has_many"
      - "-- Migration <<10-99>>: split the addresses out of customers\nBEGIN;\n"
      - ".navbar {\n  display: flex;\n"
      - "import numpy as np\nimport torch\nfrom torch import nn\n\n\nclass"
      - "#!/bin/sh\nset -eu\n\nusage() {\n"
      - "(function (root, factory) {\n  if (typeof"

  # Assistants with tools
  - domain: tools
    requests:
      - "Without looking anything up, what do you know about <<topic>>?"
      - "Which of your tools could help a <<job>>?"
    systems:
      - "You are a personal assistant. Use the tools when they help, and never guess what a tool can tell you."
      - "You act for <<name3>>, who lives in <<city3>>. The date is 2025-0<<1-9>>-<<10-28>>."
    follow_ups:
      - "Thanks. Can you do the same for <<name2>>?"
      - "Try again with different values, and compare."
      - "Summarize what you did."
      - "What do you suggest now?"
    tools:
      - name: find_flights
        description: "Search for flights."
        parameters:
          origin: "string: City of departure"
          destination: "string: City of arrival"
          date: "string: YYYY-MM-DD"
        requests:
          - "Find me a flight from <<city>> to <<city2>> on <<month>> <<1-28>>."
          - "What's the cheapest way to fly <<city>> to <<city2>> tomorrow?"
          - "Busca un vuelo de <<city>> a <<city2>> para el viernes."
        result: "[{\"flight\": \"XA<<100-999>>\", \"departs\": \"0<<5-9>>:40\", \"stops\": 1, \"price\": <<180-600>>}, {\"flight\": \"QB<<10-99>>\", \"departs\": \"<<13-22>>:15\", \"stops\": 0, \"price\": <<601-1400>>}]"
      - name: create_event
        description: "Add an event to the calendar."
        parameters:
          title: "string: Its title"
          start: "string: ISO 8601 time"
          attendees: "array: Names to invite"
        requests:
          - "Set up a meeting with <<name>> on Monday at <<9-11>>."
          - "Put lunch with <<name>> and <<name4>> in my calendar for <<month>> <<1-28>>."
          - "帮我安排明天下午三点和<<name>>开会。"
        result: "{\"status\": \"conflict\", \"with\": \"Dentist\", \"next_free\": \"<<13-17>>:30\"}"
      - name: forecast
        description: "Get the weather forecast."
        parameters:
          location: "string: A place"
          days: "integer: Days ahead"
        requests:
          - "What should I pack for three days in <<city>>?"
          - "Wird es morgen in <<city>> regnen?"
        result: "{\"location\": \"<<city>>\", \"high_c\": [<<15-33>>, <<14-32>>, <<13-31>>], \"rain_mm\": [0, <<0-12>>, <<1-20>>]}"
      - name: order_status
        description: "Look up an order."
        parameters:
          order_id: "string: The order's number"
        requests:
          - "Where is my order #<<10000-99999>>? It's been weeks."
          - "I ordered <<product>>, reference <<10000-99999>>. Has it shipped?"
        result: "{\"order_id\": \"<<10000-99999>>\", \"state\": \"held at customs\", \"location\": \"<<city>>\", \"eta_days\": <<2-15>>}"
      - name: calculate
        description: "Evaluate an arithmetic expression."
        parameters:
          expression: "string: In Python's syntax"
        requests:
          - "What is <<1000-99999>> divided by zero point zero?"
          - "Divide <<100-999>> by the difference between 12 squared and 144."
        result: "{\"error\": \"ZeroDivisionError: division by zero\"}"
      - name: knowledge_search
        description: "Search the company's documents."
        parameters:
          query: "string: What to look for"
          top_k: "integer: Number of hits"
        requests:
          - "Find what our files say about the latest budget."
          - "Do we have any notes from <<name>>? Quote the relevant part."
          - "Search our documents for anything on <<topic>>."
        result: "Hit 1 (score 0.<<50-95>>): <<text>>"
      - name: stock_quote
        description: "Get a share's latest price."
        parameters:
          ticker: "string: Its symbol"
        requests:
          - "How is ACME trading today?"
          - "I hold <<10-500>> shares of ACME. What are they worth?"
        result: "{\"ticker\": \"ACME\", \"price\": <<20-400>>.<<10-99>>, \"change_pct\": -<<0-4>>.<<1-9>>, \"currency\": \"USD\"}"
      - name: set_device
        description: "Control a device in the home."
        parameters:
          room: "string: The room"
          device: "string: light, heating or blinds"
          level: "number: The new setting"
        requests:
          - "Dim the bedroom lights to <<10-60>> percent."
          - "Il fait froid dans le salon, mets le chauffage à <<19-23>>."
        result: "{\"ok\": true}"
      - name: find_places
        description: "Find businesses nearby."
        parameters:
          kind: "string: Such as pharmacy"
          near: "string: An address or city"
          open_now: "boolean: Only open ones"
        requests:
          - "Any good noodle places open in <<city>>?"
          - "I need somewhere to eat near the station in <<city>>."
        result: "[{\"name\": \"Golden Bowl\", \"rating\": 4.<<0-9>>, \"distance_m\": <<80-900>>}, {\"name\": \"Corner Kitchen\", \"rating\": 3.<<1-9>>, \"distance_m\": <<50-400>>}]"

  # Agents that work on code and data
  - domain: tools
    systems:
      - "You are an autonomous coding agent in a repository. Inspect before you edit, make small changes, and run the tests."
      - "You are an operations agent. Explain each action briefly, and ask before anything destructive."
    follow_ups:
      - "Go ahead and fix it."
      - "What is the root cause?"
      - "Write a commit message for that."
      - "Continue."
    tools:
      - name: run_shell
        description: "Run a shell command."
        parameters:
          command: "string: The command line"
        requests:
          - "Run the tests and tell me what fails."
          - "The build is red. Find out why."
          - "Check whether my last change broke anything."
        result: "tests/test_cart.py::test_discount FAILED\n>       assert total(cart) == <<50-99>>\nE       assert <<100-140>> == <<50-99>>\n1 failed, <<12-300>> passed in <<1-9>>.<<10-99>>s"
      - name: view_file
        description: "Show a file with line numbers."
        parameters:
          path: "string: Relative to the repository"
        requests:
          - "Look at src/cart.py and check the discount logic."
          - "Explain what src/cart.py does."
        result: "1 def total(cart, discount=0):\n2     amount = sum(item.price for item in cart)\n3     if discount > 1:\n4         discount /= 100\n5     return amount + amount * discount"
      - name: edit_file
        description: "Replace text in a file."
        parameters:
          path: "string: The file"
          old: "string: Exact text to replace"
          new: "string: Its replacement"
        requests:
          - "In settings.py, change TIMEOUT = 5 to <<10-120>>."
          - "Rename getUser to fetchUser in api/client.ts."
        result: "Error: the text occurs <<2-5>> times. Give more context so that it is unique."
      - name: grep
        description: "Search the repository."
        parameters:
          pattern: "string: A regular expression"
          glob: "string: Files to search"
        requests:
          - "Where do we still call the deprecated connect_v1?"
          - "List the leftover uses of connect_v1, and plan their removal."
        result: "db/pool.go:<<10-200>>:\tconn, err := connect_v1(dsn)\ncmd/migrate/main.go:<<11-90>>:\tc, _ := connect_v1(os.Getenv(\"DSN\")) // TODO"
      - name: query_database
        description: "Run read-only SQL on the tables orders(id, city, total, created_at) and users(id, name)."
        parameters:
          sql: "string: One SELECT"
        requests:
          - "Which cities brought in the most revenue last <<month>>?"
          - "Show total sales by city, highest first."
        result: "city | revenue\n<<city>> | <<50000-99000>>\n<<city2>> | <<20000-49000>>\n<<city4>> | <<1000-19000>>"
      - name: python
        description: "Run Python, and return what it prints."
        parameters:
          code: "string: The program"
        requests:
          - "Simulate <<1000-9000>> rolls of three dice and report the mean."
          - "Use code to estimate the mean sum of three dice."
        result: "10.<<41-59>>"
      - name: http_request
        description: "Send an HTTP request."
        parameters:
          method: "string: GET or POST"
          url: "string: The address"
          body: "object: JSON to send"
        requests:
          - "Is https://api.example.com/health up?"
          - "Create the user <<name>> through https://api.example.com/v2/users."
        result: "{\"status\": 503, \"headers\": {\"retry-after\": \"<<5-120>>\"}, \"body\": \"upstream connect error\"}"
      - name: open_ticket
        description: "File an issue in the tracker."
        parameters:
          title: "string: One line"
          description: "string: Details in Markdown"
          priority: "string: low, normal or high"
        requests:
          - "File a bug: checkout hangs on Safari for about <<2-30>>% of users."
          - "Make a ticket out of this:\n<<text>>"
        result: "{\"id\": \"OPS-<<100-9999>>\", \"assignee\": \"<<name>>\", \"state\": \"open\"}"

  # Encyclopaedias
  - domain: documents
    weight: 3
    openings:
      - "<<name>> <<surname>> (<<1-28>> <<month>> 18<<10-69>> – <<2-27>> <<month2>> 19<<10-35>>) was"
      - "<<name>> <<surname>> (born <<month>> <<1-28>>, 19<<50-99>>) is a former professional"
      - "The Battle of <<surname>> Ridge was fought on <<1-28>> <<month>> 1<<600-944>> between"
      - "<<title>> is the <<2-9>>th episode of the third season of the American television series"
      - "\"<<title>>\" is a song recorded by"
      - "<<title>> is a 19<<35-99>> drama film directed by"
      - "<<title>> is a role-playing video game developed by"
      - "HMS <<surname>> was a"
      - "State Route <<10-399>> is a <<5-120>>.<<1-9>>-mile"
      - "The 19<<50-99>> Atlantic hurricane season"
      - "<<city>>\n\nHistory\n\nThe earliest"
      - "<<surname>>'s warbler is a species of"
      - "The Church of St Mary is a Grade I listed"
      - "The 20<<10-22>> season was the club's"
      - "== Reception ==\n\nCritics"
      - "== Early life and education ==\n\n<<surname>> was born in"
      - "This article is about <<topic>>. For other uses, see"
      - "The <<2-99>>th Infantry Division was formed in"
      - "<<surname>> is a town in the district of"
      - "In the study of <<topic>>, the term"
      - "The dynasty's fourth ruler came to the throne in <<310-1490>>, after"
      - "Geology and climate\n\nThe island"
    slots:
      surname: [
        Whitfield, Okonkwo, Lindqvist, Moreau, Tanaka, Castellanos, Brennan, Petrov, Haddad, Kowalski, Ashworth,
        Menon
      ]
      title: [
        The Long Winter, Glass Harbour, Night Signal, Paper Kingdom, Second Light, Iron Orchard, Far from Shore
      ]

  # News and the web
  - domain: documents
    weight: 2
    openings:
      - "<<city>>, <<month>> <<1-28>> — Officials"
      - "Shares fell sharply on Thursday after"
      - "Police in <<city>> are appealing for witnesses after"
      - "A late goal from"
      - "Opinion: We are getting <<topic>> all wrong\n\n"
      - "The prime minister faced questions on Wednesday over"
      - "Q: You started out as a <<job>>. How did that happen?\nA:"
      - "Posted by <<name>> on <<month>> <<1-28>>, 20<<10-24>>\n\nSo it's been a while since I updated, and"
      - "Re: anyone else having problems with"
      - "I bought <<product>> six months ago, and here is my honest review."
      - "<<7-15>> things nobody tells you about living in <<city>>\n\n1."
      - "Ingredients\n\n- <<2-4>> cups"
      - "Welcome to our family-run business! For over <<10-40>> years we have"
      - "We're hiring: <<job>> (<<city>>)\n\nAbout the role\n"
      - "Frequently asked questions\n\nHow do I"
      - "From: <<name>>\nTo: <<name2>>\nSubject: RE: FW:"
      - "Join us on Saturday, <<month>> <<1-28>> for"
      - "[00:00:<<10-59>>] so um today we're gonna be talking about <<topic>> and"
      - "AITA for telling my sister"
      - "Product description\n\nMade from"

  # Fiction and older prose
  - domain: documents
    openings:
      - "Chapter <<1-30>>\n\n<<name>> did not"
      - "\"You can't be serious,\" <<name>> said."
      - "It was in the autumn of the year 18<<10-90>> that I first"
      - "The ship had been silent for <<3-90>> days when"
      - "Once upon a time there was a poor"
      - "INT. POLICE STATION - NIGHT\n\n"
      - "ACT II. SCENE I.\n\nEnter"
      - "My dear Sir,\n\nI have received your letter of"
      - "And it came to pass in those days, that"
      - "When I was <<6-17>>, my mother"
      - "It may be objected that the mind has no knowledge of"
      - "The wind came down from the hills at dusk,\nAnd"

  # Science, law and manuals
  - domain: documents
    weight: 2
    openings:
      - "Abstract\n\nWe propose a"
      - "Background: Little is known about"
      - "2. Materials and Methods\n\n2.1"
      - "Table <<1-6>> shows that"
      - "References\n\n[1]"
      - "Lecture <<2-20>>: <<topic>>\n\n"
      - "Definition <<1-9>>.<<1-12>>. Let $X$ be"
      - "The appellant was convicted of"
      - "Section <<2-90>>. Definitions.\n\n(a) In this Act,"
      - "Article <<1-40>>\n\n1. Member States shall"
      - "TERMS OF SERVICE\n\nLast updated:"
      - "Item 7. Management's Discussion and Analysis\n\nNet sales"
      - "What is claimed is:\n\n1. An apparatus comprising"
      - "Mr. Speaker, I rise today to"
      - "Dosage and administration\n\nThe recommended"
      - "NAME\n       sync-tool -"
      - "## Installation\n\n"
      - "Changelog\n\n## <<1-9>>.<<0-20>>.0\n\n### Fixed\n-"
      - "2024-0<<1-9>>-<<10-28>>T08:<<10-59>>:02Z INFO"
      - "error: could not open file \"%s\": %m\nwarning: invalid value for option"
      - "WARNING: Disconnect the power before"
      - "Steps to reproduce\n\n1."

  # Translation
  - domain: languages
    weight: 3
    requests:
      - "Translate into <<tongue>>:\n\n<<text>>"
      - "Summarize this in <<tongue>>.\n\n<<text>>"
      - "Answer in <<tongue>>: what should everyone know about <<topic>>?"
      - "Teach me ten <<tongue>> phrases that a <<job>> needs, with their pronunciation."
      - "Localize these interface strings into <<tongue>>: \"Permission denied\", \"%d files could not be copied\", \"Invalid option: %s\", \"Save changes before closing?\""
      - "Write a dialogue in <<tongue>> between <<name>> and a <<job>>, with an English translation."
    follow_ups:
      - "Now into <<tongue2>>."
      - "Explain your choice of words."

  # Chinese
  - domain: languages
    weight: 4
    requests:
      - "请详细解释一下<<subject>>。"
      - "写一篇关于<<subject>>的短文，要有观点和例子。"
      - "<<subject>>和<<subject2>>有什么关系？"
      - "我是一名大学生，想了解<<subject>>，应该从哪里开始？"
      - "小明有<<30-200>>元，买了<<2-6>>本书，每本<<3-5>>元，还剩多少？请写出步骤。"
      - "用<<code_language>>实现快速排序，并加上中文注释。"
      - "帮我写一封请假邮件，语气要礼貌。"
      - "請用繁體中文介紹<<subject>>。"
      - "以秋天为题写一首七言绝句，并赏析。"
    openings:
      - "<<subject>>是指"
      - "本报讯 记者<<1-12>>月<<1-28>>日从有关部门获悉，"
      - "第<<1-40>>章\n\n天还没亮，他就"
      - "第一条 为了规范"
      - "错误：无法打开文件“%s”\n警告："
      - "臺灣位於"
    follow_ups:
      - "能再具体一点吗？"
      - "请用表格总结。"
      - "有没有反对的观点？"
    slots:
      subject: [唐朝的历史, 量子计算, 中医, 高速铁路, 通货膨胀, "《红楼梦》", 气候变化, 人口老龄化, 电动汽车, 儒家思想, 云计算, 丝绸之路]

  # Spanish
  - domain: languages
    weight: 3
    requests:
      - "Explícame qué debo saber sobre <<subject>>."
      - "Escribe un artículo de opinión sobre <<subject>>."
      - "hola, necesito un resumen sobre <<subject>> para mañana"
      - "Redacta una carta de reclamación a mi compañía eléctrica."
      - "Si <<3-9>> obreros tardan <<10-40>> días en una obra, ¿cuánto tardan 12? Razona paso a paso."
      - "Escribe un cuento breve ambientado en <<city>>."
    openings:
      - "<<city>> es una ciudad"
      - "MADRID.- El Gobierno aprobó este martes"
      - "Artículo <<1-60>>. Los ciudadanos tienen"
      - "no se pudo abrir el archivo «%s»: %s\nopción no válida"
    follow_ups:
      - "¿Puedes darme un ejemplo?"
      - "Hazlo más breve, por favor."
    slots:
      subject: [
        la guerra civil española, el realismo mágico, la energía solar, las hipotecas, el imperio inca,
        la dieta mediterránea, la inteligencia artificial, el flamenco, la sequía
      ]

  # French
  - domain: languages
    weight: 3
    requests:
      - "Peux-tu m'expliquer <<subject>> simplement ?"
      - "Rédige une dissertation courte sur <<subject>>."
      - "Quels sont les débats actuels sur <<subject>> ?"
      - "Écris une lettre de motivation pour un stage à <<city>>."
      - "Résous l'équation <<2-9>>x + <<1-30>> = <<31-99>> en détaillant."
      - "Donne-moi une recette de saison pour <<2-8>> personnes."
    openings:
      - "La commune est située à <<5-60>> km au nord de"
      - "PARIS — Le ministre a annoncé"
      - "Il était près de minuit lorsque"
      - "impossible d'ouvrir le fichier « %s » : %m\nl'option"
      - "Article <<1-40>>\nLe présent décret"
    follow_ups:
      - "Tu peux développer ?"
      - "Résume en trois points."
    slots:
      subject: [
        la laïcité, le nucléaire, l'impressionnisme, la réforme des retraites, la photosynthèse,
        le siècle des Lumières, la francophonie, le télétravail, la cybersécurité
      ]

  # German
  - domain: languages
    weight: 3
    requests:
      - "Erkläre mir bitte <<subject>>."
      - "Schreibe einen sachlichen Text über <<subject>>."
      - "Was sollte man über <<subject>> unbedingt wissen?"
      - "Formuliere eine Kündigung für meinen Handyvertrag."
      - "Ein Rechteck ist <<5-40>> cm lang und <<2-20>> cm breit. Berechne Fläche und Diagonale."
      - "Schreib eine Funktion in <<code_language>>, die Schaltjahre erkennt, und erkläre sie."
    openings:
      - "Die Gemeinde liegt im Landkreis"
      - "Berlin. Die Bundesregierung will"
      - "§ <<1-90>> Geltungsbereich\n(1)"
      - "Datei »%s« konnte nicht geöffnet werden: %s\nungültige"
      - "Als sie am nächsten Morgen"
    follow_ups:
      - "Geht das auch einfacher?"
      - "Nenne bitte Vor- und Nachteile."
    slots:
      subject: [
        die Energiewende, das Grundgesetz, die Weimarer Republik, die Steuererklärung, den Datenschutz,
        die Relativitätstheorie, das Bauhaus, die duale Ausbildung, das Immunsystem
      ]

  # Japanese
  - domain: languages
    weight: 3
    requests:
      - "<<subject>>について分かりやすく説明してください。"
      - "<<subject>>の課題と今後の展望をまとめて。"
      - "取引先に納期の遅れをお詫びするメールを書いてください。"
      - "<<subject>>をテーマに短い物語を書いて。"
      - "定価<<12-98>>00円の品を<<1-4>>割引で買うといくらですか。途中式も示してください。"
      - "<<code_language>>で二分探索を書いて、解説してください。"
    openings:
      - "<<subject>>とは、"
      - "政府は<<1-28>>日、"
      - "こんにちは！今日は久しぶりに"
      - "ファイル \"%s\" を開けませんでした\n無効な"
      - "第<<1-30>>条　この法律は、"
    follow_ups:
      - "もう少し詳しく教えて。"
      - "箇条書きにしてください。"
    slots:
      subject: [少子高齢化, 江戸時代, 地震対策, アニメ産業, 茶道, 再生可能エネルギー, 円安, 機械学習, 和食]

  # Russian
  - domain: languages
    weight: 3
    requests:
      - "Объясни простыми словами тему «<<subject>>»."
      - "Напиши небольшую статью на тему «<<subject>>»."
      - "Составь план доклада: <<subject>>."
      - "Помоги написать заявление на отпуск."
      - "Поезд прошёл <<120-900>> км за <<2-9>> ч. Найди скорость и объясни решение."
      - "Напиши на <<code_language>> сортировку слиянием с комментариями."
    openings:
      - "<<subject>> — это"
      - "МОСКВА, <<1-28>> марта. В министерстве сообщили, что"
      - "Вечером, когда гости разъехались,"
      - "не удалось открыть файл «%s»: %s\nневерный"
      - "Статья <<1-80>>. Основные понятия"
    follow_ups:
      - "А можно подробнее?"
      - "Приведи пример."
    slots:
      subject: [
        реформы Петра I, вечная мерзлота, нейронные сети, творчество Чехова, ипотека, освоение космоса, иммунитет,
        таблица Менделеева
      ]

  # Portuguese
  - domain: languages
    weight: 2
    requests:
      - "Explique <<subject>> de forma simples."
      - "Escreva uma redação sobre <<subject>>."
      - "Quais são os principais fatos sobre <<subject>>?"
      - "Me ajuda a montar um currículo para o primeiro emprego?"
    openings:
      - "O município foi fundado em"
      - "SÃO PAULO - O Banco Central"
      - "não foi possível abrir o arquivo \"%s\"\n"
    follow_ups:
      - "Pode dar um exemplo?"
      - "Resuma em tópicos."
    slots:
      subject: [
        a independência do Brasil, a bossa nova, os juros compostos, o desmatamento, as grandes navegações,
        a saúde pública, o futebol
      ]

  # Korean
  - domain: languages
    weight: 2
    requests:
      - "<<subject>>에 대해 자세히 설명해 주세요."
      - "<<subject>>의 장단점을 정리해 줘."
      - "신입 사원 자기소개서를 써 주세요."
      - "<<subject>>에 관한 블로그 글을 작성해 줘."
    openings:
      - "정부는 <<1-28>>일"
      - "조선 시대에는"
      - "파일 \"%s\"을(를) 열 수 없습니다\n"
    follow_ups:
      - "예를 들어 주세요."
      - "더 짧게 요약해 줘."
    slots:
      subject: [반도체 산업, 한글 창제, 전세 제도, 인공지능, 김장 문화, 재택근무, 기후 위기]

  # Arabic
  - domain: languages
    weight: 2
    requests:
      - "اكتب مقالاً قصيراً عن <<subject>>."
      - "ما أهم المعلومات عن <<subject>>؟"
      - "اشرح <<subject>> لطالب في المدرسة."
      - "اكتب رسالة رسمية لطلب وظيفة."
    openings:
      - "أعلنت وزارة الصحة اليوم"
      - "تقع المدينة على"
      - "المادة <<1-50>>: يجب على"
    follow_ups:
      - "أعطني مثالاً."
      - "لخّص ذلك في نقاط."
    slots:
      subject: [
        تاريخ الأندلس, الطاقة الشمسية, الشعر الجاهلي, الذكاء الاصطناعي, التجارة الإلكترونية, مرض السكري, علم الجبر
      ]

  # Hindi
  - domain: languages
    weight: 2
    requests:
      - "<<subject>> के बारे में विस्तार से बताइए।"
      - "<<subject>> पर एक निबंध लिखिए।"
      - "छुट्टी के लिए प्रधानाचार्य को पत्र लिखिए।"
      - "yaar mujhe <<topic>> simple Hinglish mein samjha do"
    openings:
      - "नई दिल्ली। केंद्र सरकार ने"
      - "एक गाँव में एक"
    follow_ups:
      - "एक उदाहरण दीजिए।"
      - "इसे छोटा कीजिए।"
    slots:
      subject: [भारतीय संविधान, योग, वायु प्रदूषण, मुग़ल साम्राज्य, डिजिटल भुगतान, क्रिकेट, सौर मंडल]

  # Italian
  - domain: languages
    weight: 2
    requests:
      - "Spiegami <<subject>> in modo chiaro."
      - "Scrivi un tema su questo argomento: <<subject>>."
      - "Organizza un fine settimana a <<city>>."
    openings:
      - "ROMA - Il Consiglio dei ministri"
      - "Il castello fu costruito nel"
      - "impossibile aprire il file \"%s\": %s\n"
    follow_ups:
      - "Puoi approfondire?"
      - "Fammi un esempio."
    slots:
      subject: [
        il Risorgimento, la Divina Commedia, il debito pubblico, i vulcani, l'opera lirica,
        la raccolta differenziata
      ]

  # Turkish
  - domain: languages
    requests:
      - "<<subject>> hakkında bilgi verir misin?"
      - "<<subject>> konusunda kısa bir yazı yaz."
    openings:
      - "Ankara'da bugün yapılan toplantıda"
    follow_ups:
      - "Bir örnek verir misin?"
    slots:
      subject: [Enflasyon, Osmanlı mimarisi, Deprem güvenliği, Yapay zekâ, Sağlıklı beslenme]

  # Vietnamese
  - domain: languages
    requests:
      - "Hãy giải thích về <<subject>>."
      - "Viết một đoạn văn về <<subject>>."
    openings:
      - "Theo Bộ Giáo dục và Đào tạo,"
    follow_ups:
      - "Cho tôi một ví dụ."
    slots:
      subject: [Tết Nguyên Đán, biến đổi khí hậu, nhà Trần, thương mại điện tử, cà phê]

  # Indonesian
  - domain: languages
    requests:
      - "Jelaskan tentang <<subject>>."
      - "Buatkan artikel singkat mengenai <<subject>>."
    openings:
      - "JAKARTA - Pemerintah akan"
    follow_ups:
      - "Bisa beri contoh?"
    slots:
      subject: [kerajaan Majapahit, gunung berapi, usaha kecil, batik, keamanan data]

  # Polish
  - domain: languages
    requests:
      - "Wyjaśnij temat: <<subject>>."
      - "Napisz krótki artykuł na temat: <<subject>>."
    openings:
      - "Wieś położona jest w województwie"
      - "nie można otworzyć pliku „%s”\n"
    follow_ups:
      - "Podaj przykład."
    slots:
      subject: [rozbiory Polski, kredyt hipoteczny, fotosynteza, muzyka Chopina, praca zdalna]

  # Dutch
  - domain: languages
    requests:
      - "Leg uit wat ik moet weten over <<subject>>."
      - "Schrijf een kort stuk over <<subject>>."
    openings:
      - "Het kabinet wil volgend jaar"
    follow_ups:
      - "Kun je een voorbeeld geven?"
    slots:
      subject: [de Deltawerken, de woningmarkt, de Gouden Eeuw, pensioenen, stikstof]

  # Ukrainian
  - domain: languages
    requests:
      - "Поясни тему «<<subject>>»."
      - "Напиши есе на тему «<<subject>>»."
    openings:
      - "Місто розташоване на"
      - "не вдалося відкрити файл «%s»\n"
    follow_ups:
      - "Наведи приклад."
    slots:
      subject: [Київська Русь, чорноземи, кібербезпека, поезія Шевченка, вітрова енергія]

  # Persian
  - domain: languages
    requests:
      - "درباره <<subject>> توضیح بده."
      - "یک متن کوتاه درباره <<subject>> بنویس."
    openings:
      - "به گزارش خبرنگار ما،"
    follow_ups:
      - "یک مثال بزن."
    slots:
      subject: [نوروز, شاهنامه, کمبود آب, هوش مصنوعی, تورم]

  # Thai
  - domain: languages
    requests:
      - "ช่วยอธิบายเรื่อง<<subject>>"
      - "เขียนบทความสั้นเกี่ยวกับ<<subject>>"
    openings:
      - "จังหวัดเชียงใหม่เป็น"
    follow_ups:
      - "ขอตัวอย่างหน่อย"
    slots:
      subject: [อาหารไทย, การออมเงิน, อยุธยา, ภาวะโลกร้อน]

  # Czech
  - domain: languages
    requests:
      - "Vysvětli téma: <<subject>>."
      - "Napiš krátký text na téma <<subject>>."
    openings:
      - "Obec se nachází v okrese"
    follow_ups:
      - "Uveď příklad."
    slots:
      subject: [husitství, inflace, jaderná energie, vaření piva]

  # Swedish
  - domain: languages
    requests:
      - "Berätta om <<subject>>."
      - "Skriv en kort text om <<subject>>."
    openings:
      - "Regeringen föreslår att"
    follow_ups:
      - "Kan du ge ett exempel?"
    slots:
      subject: [allemansrätten, vikingatiden, vattenkraft, föräldraledighet]

  # Hebrew
  - domain: languages
    requests:
      - "הסבר בקצרה על <<subject>>."
      - "כתוב מאמר קצר על <<subject>>."
    openings:
      - "העיר נוסדה בשנת"
    follow_ups:
      - "תן דוגמה."
    slots:
      subject: [התפלת מים, בינה מלאכותית, ים המלח, חיסכון לפנסיה]

  # Greek
  - domain: languages
    requests:
      - "Εξήγησέ μου το θέμα: <<subject>>."
      - "Γράψε ένα κείμενο με θέμα: <<subject>>."
    openings:
      - "Η κυβέρνηση ανακοίνωσε"
    follow_ups:
      - "Δώσε ένα παράδειγμα."
    slots:
      subject: [η αθηναϊκή δημοκρατία, ο τουρισμός, οι σεισμοί, το ελαιόλαδο]

  # Bengali
  - domain: languages
    requests:
      - "<<subject>> সম্পর্কে বুঝিয়ে বলুন।"
      - "<<subject>> নিয়ে একটি অনুচ্ছেদ লিখুন।"
    openings:
      - "ঢাকায় আজ সকালে"
    follow_ups:
      - "একটি উদাহরণ দিন।"
    slots:
      subject: [সুন্দরবন, ভাষা আন্দোলন, বন্যা, ইন্টারনেট]

  # Romanian, Hungarian and Finnish
  - domain: languages
    requests:
      - "Explică-mi cum funcționează un credit bancar."
      - "Scrie despre istoria Transilvaniei."
      - "Magyarázd el, hogyan működik a védőoltás."
      - "Írj egy rövid történetet a Balatonról."
      - "Kerro, miten revontulet syntyvät."
      - "Kirjoita lyhyt työhakemus."
    openings:
      - "A település első írásos említése"
      - "Hallitus esittää, että"

  # Swahili, Tagalog, Tamil and Urdu
  - domain: languages
    requests:
      - "Eleza umuhimu wa elimu kwa jamii."
      - "Ipaliwanag kung paano nabubuo ang bagyo."
      - "தமிழ் இலக்கியத்தின் வரலாற்றை விளக்குங்கள்."
      - "صحت مند زندگی پر ایک مضمون لکھیں۔"
    openings:
      - "Serikali imetangaza kuwa"
      - "சென்னையில் இன்று"
